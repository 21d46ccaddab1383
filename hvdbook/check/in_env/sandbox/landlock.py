"""Landlock forbids a process and its children to write outside some folders, without privilege."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from hvdbook.check.in_env.sandbox.libc import call, forgo_new_privileges

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION = PATH_BENEATH = 1
WRITE_FILE, REMOVE_FILE, MAKE_FILE = 1 << 1, 1 << 5, 1 << 8
REMOVE_OR_MAKE_ANYTHING = 0x1FF0
MOVE = 1 << 13  # from version 2
TRUNCATE = 1 << 14  # from version 3
OF_THE_SYSTEM = {
    Path("/dev"): WRITE_FILE | TRUNCATE,
    Path("/proc"): WRITE_FILE | TRUNCATE,
    Path("/dev/shm"): MAKE_FILE | REMOVE_FILE,  # for shared memory and semaphores
}


def allow_writes_only_in(folders: Iterable[Path]) -> bool:
    """Returns False if the kernel has no Landlock."""
    try:
        version = call("syscall", CREATE_RULESET, 0, 0, ASK_VERSION)
    except OSError:
        return False
    known = WRITE_FILE | REMOVE_OR_MAKE_ANYTHING
    known |= MOVE if version >= 2 else 0
    known |= TRUNCATE if version >= 3 else 0
    ruleset = call("syscall", CREATE_RULESET, struct.pack("Q", known), 8, 0)
    for folder, rights in (OF_THE_SYSTEM | dict.fromkeys(folders, known)).items():
        if folder.is_dir():
            rule = struct.pack("=Qi", rights & known, os.open(folder, os.O_PATH))
            call("syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)
    forgo_new_privileges()
    call("syscall", RESTRICT_SELF, ruleset, 0)
    return True
