"""A rank's Horovod, which stops where the other ranks stop, and can be started again."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

from horovod.common import process_sets
from horovod.common.basics import HorovodBasics

from hvdbook.lab.in_env import frameworks
from hvdbook.lab.in_env.board import Board
from hvdbook.lab.in_env.transcript import named
from hvdbook.wrapping import around

NOTICE_SECONDS = 5
POLL_SECONDS = 0.005


class Member:
    """Make it before a framework's Horovod is imported, which keeps these functions by name."""

    def __init__(self, board: Board, rank: int) -> None:
        self.board = board
        self.rank = rank
        self.is_in_a_cell = False
        self.framework: frameworks.Framework | None = None
        self.is_initialized = False
        self.init_arguments: tuple[tuple, dict] = (), {}
        self.added_sets: list[Any] = []
        self.basics: Any = None
        self.shutting_down = threading.Lock()  # two threads must not do it at once
        self.bare_shutdown = HorovodBasics.shutdown
        around(HorovodBasics, "init", self.init)
        around(HorovodBasics, "shutdown", self.shutdown)
        around(process_sets, "add_process_set", self.add_process_set)

    @property
    def is_running_the_cell(self) -> bool:
        """Other threads may make their calls in any order."""
        return self.is_in_a_cell and threading.current_thread() is threading.main_thread()

    def take_the_interrupt(self, *_signal: object) -> None:
        """Only once, whether it comes by the board or as a signal, so that a handler can finish."""
        if self.board.fields.must_stop[self.rank]:
            self.board.fields.must_stop[self.rank] = False
            raise KeyboardInterrupt

    def stop_if_interrupted(self) -> None:
        if self.is_running_the_cell and not self.board.may_enter_a_collective(self.rank):
            self.take_the_interrupt()

    def collective(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.stop_if_interrupted()
        return original(*args, **kwargs)

    def meet_the_others(self, call: str) -> None:
        """Horovod does not warn of a rank that is missing from init() or from shutdown()."""
        if not self.is_running_the_cell:
            return
        self.stop_if_interrupted()
        calls = getattr(self.board.fields, call)
        calls[self.rank] += 1
        notice_at = time.monotonic() + NOTICE_SECONDS
        while True:
            has_finished = list(self.board.fields.has_finished)  # first, as its calls come before
            missing = [rank for rank, count in enumerate(calls) if count < calls[self.rank]]
            if not missing:
                return
            if gone := [rank for rank in missing if has_finished[rank]]:
                problem = f"Every rank must call hvd.{call}(), but {named(gone)} left this cell"
                raise LeftAlone(f"{problem} without that call.")
            if time.monotonic() > notice_at:
                print(f"Waiting in hvd.{call}() for {named(missing)}.", file=sys.stderr)
                notice_at = float("inf")
            time.sleep(POLL_SECONDS)

    def init(self, original: Callable, basics: Any, /, *args: Any, **kwargs: Any) -> None:
        self.meet_the_others("init")
        original(basics, *args, **kwargs)
        if not self.is_initialized:
            self.is_initialized = True
            self.init_arguments = args, kwargs
            self.added_sets = []
        if not self.framework:
            self.framework = frameworks.in_use()
            self.framework.hook_collectives(self.collective)
            self.basics = basics

    def shutdown(self, original: Callable, basics: Any) -> None:
        self.meet_the_others("shutdown")
        self.is_initialized = False
        with self.shutting_down:
            original(basics)

    def release_the_others(self) -> None:
        """One rank's shutdown ends the collectives of all. The cell may have ended meanwhile."""
        with self.shutting_down:
            if self.basics and self.board.fields.is_released:
                self.bare_shutdown(self.basics)

    def add_process_set(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.added_sets.append(original(*args, **kwargs))
        return self.added_sets[-1]

    def wait_for_collectives(self) -> None:
        """One that no other rank has started then stalls, and is not paired with a later one."""
        if self.framework and self.is_initialized:
            self.framework.wait_for_collectives()

    def start_again(self) -> None:
        """With no collective under way, and with the process sets that the notebook has made."""
        if not (self.framework and self.is_initialized):
            return
        hvd = sys.modules[self.framework.module]
        args, kwargs = self.init_arguments
        added_sets = [each for each in self.added_sets if each.process_set_id is not None]
        hvd.shutdown()
        hvd.init(*args, **kwargs)
        for each in added_sets:
            each._invalidate()
            hvd.add_process_set(each)

    def checksums(self, variables: dict[str, object]) -> dict[str, list[int]]:
        """Of the trained weights of each model among the notebook's variables."""
        found = {}
        for name, value in variables.items():
            if self.framework and not name.startswith("_"):
                with contextlib.suppress(Exception):  # an unusual model must not cost the variables
                    arrays = self.framework.trained_arrays(value)
                    found[name] = [zlib.crc32(array.tobytes()) for array in arrays]
        return {name: checksums for name, checksums in found.items() if checksums}


class LeftAlone(Exception):
    """This rank has waited for others that did not come."""
