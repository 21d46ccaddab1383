import pytest

from tests.conftest import set_up
from tests.support.jobs import RECIPES


@pytest.fixture(scope="module")
def recipe(request):
    """The one that the test is given, or else its module's RECIPE."""
    script = RECIPES[getattr(request, "param", None) or request.module.RECIPE]
    set_up(script.framework)
    return script
