"""Has the kernel pause each system call that changes a file, until we answer. This is seccomp.

It sees a call from any language and any child process, whatever that program is linked with.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import os
import platform
import struct
from pathlib import Path
from typing import NamedTuple

from hvdbook.check.in_env.sandbox.libc import call, forgo_new_privileges


class Kind(enum.Enum):
    OPEN = enum.auto()
    WRITE = enum.auto()  # to an open file
    MAKE = enum.auto()
    REMOVE = enum.auto()
    RENAME = enum.auto()
    ALTER = enum.auto()  # the size, mode, owner, times or attributes


class Signature(NamedTuple):
    """`arguments` has a letter for each: d(escriptor), p(ath), f(lags), or - for any other."""

    kind: Kind
    arguments: str


# By their numbers on x86-64.
CALLS = {
    number: Signature(kind, arguments)
    for kind, arguments, numbers in [
        (Kind.OPEN, "pf", [2]),  # open
        (Kind.OPEN, "p", [85]),  # creat
        (Kind.OPEN, "dpf", [257]),  # openat
        (Kind.WRITE, "d", [1, 18, 40]),  # write, pwrite64, sendfile
        (Kind.WRITE, "--d", [326]),  # copy_file_range
        (Kind.MAKE, "p", [83, 133]),  # mkdir, mknod
        (Kind.MAKE, "dp", [258, 259]),  # mkdirat, mknodat
        (Kind.MAKE, "-p", [88]),  # symlink
        (Kind.MAKE, "-dp", [266]),  # symlinkat
        (Kind.MAKE, "pp", [86]),  # link
        (Kind.MAKE, "dpdp", [265]),  # linkat
        (Kind.REMOVE, "p", [84, 87]),  # rmdir, unlink
        (Kind.REMOVE, "dp", [263]),  # unlinkat
        (Kind.RENAME, "pp", [82]),  # rename
        (Kind.RENAME, "dpdp", [264]),  # renameat
        (Kind.RENAME, "dpdpf", [316]),  # renameat2
        (Kind.ALTER, "p", [76, 90, 92, 94, 132, 235]),  # truncate, chmod, chown, utime and the like
        (Kind.ALTER, "p", [188, 189, 197, 198]),  # setxattr, removexattr and the like
        (Kind.ALTER, "d", [91, 93, 190, 199]),  # fchmod, fchown, fsetxattr, fremovexattr
        (Kind.ALTER, "dp", [260, 261, 268, 280, 452, 463, 466]),  # their forms that end in "at"
    ]
    for number in numbers
}
CHANGING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
UNWATCHED_DESCRIPTORS = 1000  # from this number on. The observer's own reports use them

SECCOMP, SET_MODE_FILTER, AT_FDCWD = 317, 1, -100
LISTENER_FLAGS = 4 | 8 | 16  # no slow mitigations; return a listener; fail before Linux 5.7
UNINTERRUPTIBLE = 32  # from Linux 5.19
RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
ALLOW, PAUSE = (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x7FC00000)
NUMBER_OFFSET, MACHINE_OFFSET, ARGUMENTS_OFFSET, X86_64 = 0, 4, 16, 0xC000003E


def program() -> list[tuple[int, int, int, int]]:
    """The filter, in BPF. An instruction is: operation, skip if true, skip if false, operand."""
    code = [(LOAD, 0, 0, MACHINE_OFFSET), (IF_EQUAL, 1, 0, X86_64), ALLOW]
    code.append((LOAD, 0, 0, NUMBER_OFFSET))
    for number, (kind, arguments) in CALLS.items():
        body = [PAUSE]
        load_the_last = (LOAD, 0, 0, ARGUMENTS_OFFSET + 8 * (len(arguments) - 1))
        if kind is Kind.OPEN and arguments.endswith("f"):
            body = [load_the_last, (IF_ANY_BIT, 0, 1, CHANGING_FLAGS), PAUSE, ALLOW]
        elif kind is Kind.WRITE:
            body = [load_the_last, (IF_AT_LEAST, 1, 0, UNWATCHED_DESCRIPTORS), PAUSE, ALLOW]
        code += [(IF_EQUAL, 0, len(body), number), *body]
    return [*code, ALLOW]


def listen() -> int | None:
    """Applies the filter to this thread and its later children. None if the kernel cannot."""
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in program())
    buffer = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    forgo_new_privileges()
    if platform.machine() == "x86_64":
        for flags in (LISTENER_FLAGS | UNINTERRUPTIBLE, LISTENER_FLAGS):
            with contextlib.suppress(OSError):
                return call("syscall", SECCOMP, SET_MODE_FILTER, flags, header)
    return None


class Call:
    """The next paused call."""

    def __init__(self, listener: int) -> None:
        notice = fcntl.ioctl(listener, RECEIVE, bytes(80))
        self.id, self.thread, _, number, _, _, *values = struct.unpack("QIIiIQ6Q", notice)
        self.listener = listener
        self.kind, letters = CALLS[number]
        self.arguments = list(zip(letters, values))
        as_creat_opens = os.O_CREAT | os.O_TRUNC if self.kind is Kind.OPEN else 0
        self.flags = dict(self.arguments).get("f", as_creat_opens)

    def paths(self) -> list[Path]:
        """Absolute, but not resolved. A descriptor counts only if no path follows it."""
        process = f"/proc/{self.thread}"
        paths = []
        base = "cwd"
        for letter, value in self.arguments:
            if letter == "d" and ctypes.c_int(value).value != AT_FDCWD:
                base = f"fd/{ctypes.c_int(value).value}"
            elif letter == "p":
                text = self.text_at(value).replace("/proc/self/", f"{process}/")
                folder = "/" if text.startswith("/") else os.readlink(f"{process}/{base}")
                paths.append(Path(process, folder, text))
                base = "cwd"
        return paths or [Path(process, os.readlink(f"{process}/{base}"))]  # a pipe is in /proc

    def text_at(self, address: int) -> str:
        if not address:
            return ""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])

    def answer(self, error: int | None) -> None:
        """None leaves the call to the kernel. Otherwise it ends with this errno, or with 0."""
        flags = CONTINUE if error is None else 0
        fcntl.ioctl(self.listener, SEND, struct.pack("QqiI", self.id, 0, -(error or 0), flags))
