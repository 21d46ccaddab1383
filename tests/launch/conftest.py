import pytest

from tests.support.jobs import write

RANK = """
import json, os, signal, subprocess, sys, time
rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
"""


@pytest.fixture
def job(any_framework, controller, tmp_path):
    """The words that run this code on two ranks."""

    def words(code):
        path = write(tmp_path / "a job's $name.py", RANK + code)
        return ["run", path, "--framework", any_framework, *["--mpi"] * (controller == "mpi")]

    return words
