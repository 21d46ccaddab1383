"""Answers the job's paused system calls, and reports which rank writes where.

The kernel is what protects the files, from this code too. The supervisor prepares the view for a
change, names the changes that are refused, and refuses the few kinds that Landlock does not cover.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import signal
import subprocess
from pathlib import Path

from hvdbook.check.in_env.sandbox import libc
from hvdbook.check.in_env.sandbox.syscalls import Call, Kind
from hvdbook.check.in_env.sandbox.view import SHARED_MEMORY, View, is_a_device, is_in

TKILL = 200


def is_a_file(path: Path) -> bool:
    """As opposed to a device, a pipe, or a file that has no name."""
    return not (is_a_device(path) or path.name.endswith(" (deleted)"))


class Supervisor:
    def __init__(self, scratch: Path, view: View, writable: list[Path]) -> None:
        self.scratch = scratch
        self.view = view
        self.writable = writable
        self.shared_memory: set[Path] = set()  # the files that the job has made in the real folder
        self.reported: dict[tuple, tuple[int, ...]] = {}
        self.ranks: dict[int, int | None] = {}  # of each thread
        self.last_move: dict[int, list[Path]] = {}  # of each thread

    def serve(self, listener: int) -> None:
        while True:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has gone
                call = Call(listener)
                call.answer(self.outcome(call))

    def outcome(self, call: Call) -> int | None:
        try:
            paths = call.paths()
        except OSError:  # the process does not let us look
            return errno.EPERM if call.kind is Kind.ALTER else None
        if call.kind is Kind.WRITE:
            self.report(call, paths[0], "write")
            return None
        try:
            return self.outcome_of_a_change(call, paths)
        except OSError as error:
            return error.errno
        except RecursionError:
            return errno.ELOOP

    def outcome_of_a_change(self, call: Call, paths: list[Path]) -> int | None:
        if call.kind is Kind.MAKE and os.path.lexists(paths[-1]):
            return errno.EEXIST
        is_open = call.kind is Kind.OPEN
        empties = is_open and bool(call.flags & os.O_TRUNC)
        follows = call.kind is Kind.ALTER or (is_open and not call.flags & os.O_EXCL)
        paths = [self.view.resolve(path, follows, not empties) for path in paths]
        target = paths[-1]
        if self.last_move.pop(call.thread, None) == paths and not os.path.lexists(paths[0]):
            return 0  # a signal has made the kernel repeat a call that we have carried out
        creates = call.kind in (Kind.MAKE, Kind.RENAME) or bool(call.flags & os.O_CREAT)
        if not os.path.lexists(target.parent if creates else target):
            return None if not is_a_file(target) else errno.ENOENT
        is_a_folder_or_link = call.kind is Kind.MAKE and len(paths) == 1
        if target.parent == SHARED_MEMORY and not (os.path.lexists(target) or is_a_folder_or_link):
            self.note_shared_memory(target)

        refused = [path for path in paths if not self.may_change(path)]
        if refused:
            self.report(call, refused[-1], "refused")
        if call.kind is Kind.RENAME or empties:
            self.report(call, target, "write" if refused else "empty" if empties else "rename")
        if refused:
            return errno.EROFS
        if call.kind is Kind.RENAME and not call.flags:
            return self.move(call.thread, paths)
        return None

    def note_shared_memory(self, path: Path) -> None:
        """Without an overlay, the job may make new files in the real folder. We remove them."""
        if not is_in(path, self.writable):
            self.shared_memory.add(path)

    def may_change(self, path: Path) -> bool:
        return is_in(path, self.writable) or path in self.shared_memory or not is_a_file(path)

    def move(self, thread: int, paths: list[Path]) -> int | None:
        """An overlay is a file system of its own, so it refuses renames that the disk allows."""
        source, target = paths
        if source.parent == target.parent and not source.is_dir():
            return None
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV or subprocess.call(["mv", "-fT", source, target]):
                raise
        self.last_move[thread] = paths
        return 0

    def rank_of(self, process: int) -> int | None:
        """A rank's threads and child processes count as that rank."""
        while process > 1:
            status = Path(f"/proc/{process}/status").read_text(errors="replace")
            group, process = map(int, re.findall(r"(?m)^(?:Tgid|PPid):\s*(\d+)", status))
            with contextlib.suppress(FileNotFoundError):
                return int(os.readlink(self.scratch / f"process-{group}"))
        return None

    def moment_of(self, rank: int) -> tuple[int, ...]:
        try:
            return tuple(json.loads((self.scratch / f"rank-{rank}.status").read_bytes())["moment"])
        except ValueError:  # it has sent no collective yet
            return 0, 0

    def report(self, call: Call, path: Path, event: str) -> None:
        """Once for each moment of the rank at which it happens."""
        if path.parent == self.scratch or not is_a_file(path):
            return
        with contextlib.suppress(OSError):  # the process has gone, or the disk is full
            rank = self.ranks.get(call.thread)
            if rank is None:
                rank = self.ranks[call.thread] = self.rank_of(call.thread)
            if rank is None:
                return
            subject, moment = (call.thread, path, event), self.moment_of(rank)
            if self.reported.get(subject) == moment:
                return
            offset = (self.scratch / f"rank-{rank}.stacks").stat().st_size
            # HDF5 crashes if another rank writes just after its open, so it must not pause there.
            is_hdf5 = event == "empty" and call.flags & os.O_RDWR
            if subject not in self.reported and not is_hdf5:
                # The rank answers this signal by dumping its stack. Other programs ignore it.
                libc.call("syscall", TKILL, call.thread, signal.SIGURG)
            self.reported[subject] = moment
            facts = {"event": event, "path": str(path), "moment": moment, "stack_offset": offset}
            with (self.scratch / f"rank-{rank}.writes").open("a") as file:
                print(json.dumps(facts), file=file)

    def clean_up(self) -> None:
        for path in list(self.shared_memory):
            path.unlink(missing_ok=True)
