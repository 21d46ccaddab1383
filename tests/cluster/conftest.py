import pytest

from tests.conftest import set_up
from tests.support.jobs import ALL_SCRIPTS, CHOSEN


@pytest.fixture(scope="session")
def skeleton():
    if "pytorch" not in CHOSEN:
        pytest.skip("FRAMEWORKS leaves PyTorch out")
    set_up("pytorch")
    return ALL_SCRIPTS["pytorch_mnist"]
