import pytest

from tests.support.jobs import ALL_SCRIPTS


@pytest.fixture(scope="session")
def skeleton(pytorch):
    return ALL_SCRIPTS["pytorch_mnist"]
