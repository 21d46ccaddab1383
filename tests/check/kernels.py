"""Kernels that offer less than this one, and snapshots of the files that they must protect."""

import os
import stat
import subprocess
import sys

import pytest

from tests.check.running import SCRIPTS
from tests.support.jobs import write

UNSHARE, SECCOMP, LANDLOCK = 272, 317, 444
FILES = ["checkpoint.pt", "model.safetensors", "log.txt", "target", "moved/inner/file"]
FILES += ["replaced/old", "becomes a folder", "cut", "shell", "edited", "deleted", "linked"]
FILES += ["ckpt-500/model.pt", "best/model.pt"]
HAS_LANDLOCK = f"import ctypes; exit(ctypes.CDLL(None).syscall({LANDLOCK}, 0, 0, 1) < 1)"


def skip_unless(*command):
    if subprocess.run(command, stderr=subprocess.DEVNULL).returncode:
        pytest.skip(f"needs a kernel on which this works: {command}")


def lacking(*calls):
    """The words before a command that runs without these system calls."""
    if UNSHARE not in calls:
        skip_unless("unshare", "-rm", "true")
    if LANDLOCK not in calls:
        skip_unless(sys.executable, "-c", HAS_LANDLOCK)
    return [sys.executable, SCRIPTS / "without_calls.py", ",".join(map(str, calls))]


def furnish(folder):
    for name in FILES:
        write(folder / name, name)
    (folder / "link").symlink_to("target")
    (folder / "large").write_bytes(bytes(2**21))
    return folder


def snapshot(folder):
    found = {}
    for path in folder.rglob("*"):
        facts = path.lstat()
        is_file = stat.S_ISREG(facts.st_mode)
        content = (path.read_bytes(), facts.st_mtime_ns, facts.st_nlink) if is_file else None
        found[path] = facts.st_mode, facts.st_gid, content, path.is_symlink() and os.readlink(path)
    return found
