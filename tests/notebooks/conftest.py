import pytest

from tests.conftest import set_up
from tests.support.notebooks import NOTEBOOKS


@pytest.fixture(params=NOTEBOOKS)
def notebook(request):
    set_up(NOTEBOOKS[request.param].framework)
    return NOTEBOOKS[request.param]
