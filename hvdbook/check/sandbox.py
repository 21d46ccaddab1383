"""The scratch folder that takes all of a job's writes. in_env/sandbox confines the job to it."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.launch.launcher import Job
from hvdbook.processes import undisturbed

CONFINE = PACKAGE / "check/in_env/confine.py"
NO_OVERLAYS = "HVDBOOK_NO_OVERLAYS"
NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
OF_SHARED_MEMORY = re.compile(r"</torch_|shared memory|/dev/shm")
REFUSALS = (os.strerror(errno.EROFS), "readonly database", "unable to open database file")
LEAST_FREE_BYTES = 2**16


def confined(command: list[str], job: Job, scratch: Path, protects: bool) -> list[str]:
    settings = {
        "scratch": str(scratch),
        "protects": protects,
        "mounts": not os.environ.get(NO_OVERLAYS),
        "argv": [os.path.abspath(job.script.path), *job.arguments],
    }
    return [sys.executable, "-IB", str(CONFINE), json.dumps(settings), *command]


def is_full(scratch: Path) -> bool:
    return shutil.disk_usage(scratch).free < LEAST_FREE_BYTES


def no_room() -> str:
    return f"TMPDIR ({tempfile.gettempdir()}) is full. It takes all that the script writes."


def remove_scratch(scratch: Path) -> None:
    """An overlay leaves folders that not even their owner may enter."""
    for folder, names, _ in os.walk(scratch):
        for inner in (Path(folder, name) for name in names):
            if not inner.is_symlink():
                inner.chmod(0o700)
    shutil.rmtree(scratch)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """The job must have ended when the block is left."""
    scratch = Path(tempfile.mkdtemp(prefix="hvdbook-check-")).resolve()
    try:
        if is_full(scratch):
            raise UserError(no_room())
        yield scratch
    finally:
        with undisturbed():
            remove_scratch(scratch)
