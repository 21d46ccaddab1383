"""What the relay and the ranks know of each other during a cell, in a file that they all map.

An interrupt that reached the ranks at different places would leave them with different weights.
So each rank counts its collectives here, and all stop before the first one that none has entered.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Board:
    def __init__(self, folder: Path, size: int) -> None:
        class Fields(ctypes.Structure):
            _fields_ = (
                ("execution_count", ctypes.c_int64),
                ("must_stop", ctypes.c_bool * size),  # until the rank has raised KeyboardInterrupt
                ("stop_after", ctypes.c_int64),  # so many collectives
                ("is_released", ctypes.c_bool),  # Horovod is shut down, to free the ranks that wait
                ("has_finished", ctypes.c_bool * size),
                ("collectives", ctypes.c_int64 * size),
                ("init", ctypes.c_int64 * size),  # the calls of hvd.init()
                ("shutdown", ctypes.c_int64 * size),
            )

        self.file = (folder / "board").open("a+b")
        self.file.truncate(ctypes.sizeof(Fields))
        self.memory = mmap.mmap(self.file.fileno(), 0)
        self.fields: Any = Fields.from_buffer(self.memory)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(self.file, fcntl.LOCK_UN)

    def start_a_cell(self, execution_count: int) -> None:
        self.memory[:] = bytes(len(self.memory))
        self.fields.execution_count = execution_count

    def ask_to_stop(self, ranks: set[int]) -> None:
        with self.locked():
            self.fields.stop_after = max(self.fields.collectives)
            for rank in ranks:
                self.fields.must_stop[rank] = True

    def may_enter_a_collective(self, rank: int) -> bool:
        """A rank that is behind goes on, as another has already entered this collective."""
        fields = self.fields
        with self.locked():
            if fields.must_stop[rank] and fields.collectives[rank] >= fields.stop_after:
                return False
            fields.collectives[rank] += 1
            return True
