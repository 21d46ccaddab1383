import functools
import shutil

import pytest

from tests.support.equivalence import train_exactly


@pytest.fixture(scope="session")
def exact_run(tmp_path_factory):
    """Each run is made once, and serves many tests."""

    @functools.cache
    def run(script, ranks, epochs):
        folder = tmp_path_factory.mktemp(f"{script.path.stem}-{ranks}-{epochs}-")
        return train_exactly(script.path, folder, ranks=ranks, epochs=epochs).ok()

    return run


@pytest.fixture
def halfway(script, exact_run, tmp_path):
    """A folder as a two-rank run left it after one epoch."""
    return shutil.copytree(exact_run(script, 2, 1).folder, tmp_path / "0" / "run")
