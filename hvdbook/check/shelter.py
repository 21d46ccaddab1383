"""Keeps a job from changing any file, and notes which rank writes where.

Overlay mounts cover the folders that a script is likely to write in, so no write reaches them.
Everywhere else, and where the kernel allows no overlay, a journal undoes the changes afterwards.
A preloaded library, in_env/announce_writes.c, reports each change before it is made.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import secrets
import select
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hvdbook.check.journal import Journal
from hvdbook.envs.environments import digest, home
from hvdbook.errors import UserError
from hvdbook.files import IN_ENV
from hvdbook.findings import listed
from hvdbook.processes import undisturbed

LIBRARY_SOURCE = IN_ENV / "announce_writes.c"
NO_OVERLAYS = "HVDBOOK_NO_OVERLAYS"
MESSAGE_BYTES = 16384


class Write(NamedTuple):
    rank: int
    path: Path
    only_empties: bool  # as opening with "w" does


def library() -> Path:
    """The path of the preloaded library. The first call compiles it, in about a second."""
    path = home() / f"check-{digest(LIBRARY_SOURCE.read_bytes(), platform.libc_ver())}.so"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise UserError(
            f"`check` needs a C compiler, but {compiler[0]} was not found. Set CC to one."
        )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        command = [*compiler, "-shared", "-fPIC", "-o", str(draft), str(LIBRARY_SOURCE), "-ldl"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise UserError(f"cannot compile {LIBRARY_SOURCE}:\n{result.stderr[-2000:]}")
        draft.replace(path)
    return path


def likely_folders(words: Sequence[str]) -> list[str]:
    """The working, home and temporary folders, and the folders of any paths in `words`."""
    folders = {os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()}
    for word in words:
        path = os.path.realpath(word.rpartition("=")[2])
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        folders.add(path)
    real = {os.path.realpath(folder) for folder in folders if os.path.isdir(folder)}
    return sorted(folder for folder in real if not folder.startswith(("/dev", "/proc", "/sys")))


def is_a_device(path: Path) -> bool:
    return path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and path.parts[2:3] != ("shm",)


class Shelter:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch  # the only folder that the job's writes really reach
        self.journal = Journal(scratch / "originals")
        self.name = f"hvdbook-check-{secrets.token_hex(8)}"
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(f"\0{self.name}")
        self.listener.listen()
        self.refusals: list[str] = []

    def around(self, command: list[str], paths: Sequence[str]) -> list[str]:
        """Wraps the command so that it runs with the overlays and the preloaded library."""
        preloads = [str(library()), *os.environ.get("LD_PRELOAD", "").split()]
        settings = {
            "scratch": str(self.scratch),
            "folders": [] if os.environ.get(NO_OVERLAYS) else likely_folders(paths),
            "variables": {
                "LD_PRELOAD": " ".join(preloads),
                "HVDBOOK_CHECK_SOCKET": self.name,
                "HVDBOOK_CHECK_FOLDER": str(self.scratch),
            },
        }
        return [sys.executable, "-I", str(IN_ENV / "overlays.py"), json.dumps(settings), *command]

    @cached_property
    def covered(self) -> list[Path]:
        """Known once the job has started."""
        return list(map(Path, json.loads((self.scratch / "covered.json").read_text())))

    def needs_the_journal(self, path: Path) -> bool:
        return not (is_a_device(path) or any(map(path.is_relative_to, self.covered)))

    def remember(self, path: Path) -> None:
        if self.needs_the_journal(path):
            self.journal.remember(path)

    def remember_a_rename(self, source: Path, target: Path, process: int) -> None:
        if not (self.needs_the_journal(source) or self.needs_the_journal(target)):
            return
        as_it_sees_it = Path(f"/proc/{process}/root{source}")
        inside = [] if as_it_sees_it.is_symlink() else as_it_sees_it.rglob("*")
        for part in [Path(), *(path.relative_to(as_it_sees_it) for path in inside)]:
            self.remember(source / part)
            self.remember(target / part)

    def serve(self, seconds: float, on_write: Callable[[Write], None]) -> None:
        """Answers the job's processes for `seconds`. Each process blocks until it is answered."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if not select.select([self.listener], [], [], left)[0]:
                return
            line, _ = self.listener.accept()
            with line, contextlib.suppress(ConnectionError):  # its process may have died
                self.answer(line, on_write)

    def answer(self, line: socket.socket, on_write: Callable[[Write], None]) -> None:
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid() or not (message := line.recv(MESSAGE_BYTES)):
            return
        event, rank, first, second = map(os.fsdecode, message.split(b"\0"))
        path = Path(first)
        try:
            if event in ("change", "empty"):
                self.remember(path)
            elif event == "rename":
                self.remember_a_rename(path, Path(second), process)
            elif event == "made" and self.needs_the_journal(path):
                self.journal.remember_as_new(path)
        except OSError as error:
            self.refusals.append(f"{path} ({error.strerror})")
            return  # with no answer, the job gets a "read-only file system" error
        written = Path(second or first)
        if event in ("empty", "write", "rename") and rank and not is_a_device(written):
            on_write(Write(int(rank), written, only_empties=event == "empty"))
        line.send(b"y")

    def refuse_all(self) -> None:
        """Blocks further changes, such as a checkpoint that a script saves when it is stopped."""
        self.listener.close()


def remove_scratch(scratch: Path) -> None:
    """An overlay leaves folders that not even their owner may enter."""
    for folder, names, _ in os.walk(scratch):
        for inner in (Path(folder, name) for name in names):
            if not inner.is_symlink():
                inner.chmod(0o700)
    shutil.rmtree(scratch)


@contextlib.contextmanager
def sheltered() -> Iterator[Shelter]:
    """The job must have ended when the block is left."""
    shelter = Shelter(Path(tempfile.mkdtemp(prefix="hvdbook-check-")).resolve())
    try:
        yield shelter
    finally:
        with undisturbed():
            shelter.refuse_all()
            if failed := shelter.journal.undo():
                raise UserError(
                    f"the script changed {listed(failed)}, and that could not be undone. "
                    f"The original files are in {shelter.journal.copies}."
                )
            remove_scratch(shelter.scratch)
