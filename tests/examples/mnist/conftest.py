import shutil

import pytest


@pytest.fixture
def halfway(script, exact_run, tmp_path):
    """A folder as a two-rank run left it after one epoch."""
    return shutil.copytree(exact_run(script, 2, 1).folder, tmp_path / "0" / "run")
