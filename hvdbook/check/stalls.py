"""Distinguishes a deadlock from ranks that are waiting for a slow rank."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdbook.check.places import Stack, at, is_the_observers
from hvdbook.check.reader import Reader
from hvdbook.check.records import Rank
from hvdbook.processes import descendants, send

QUIET_SECONDS = 7  # without a step or a collective, before we look. Horovod has warned by then
IDLE_SECONDS = 15  # for which a rank that the others wait for may do nothing
WINDOW_SECONDS = 3  # over which a rank's work is measured
LEAST_CPU_SHARE = 0.02
LEAST_BYTES = 100_000  # read or written in a window
# A collective in a graph, in MXNet's engine or in torch.distributed is waited for in these.
WAITING_PLACES = re.compile(r"/(tensorflow|mxnet|torch/(distributed|autograd|nn/parallel))/")


@dataclass
class Position:
    """Where one rank is while the job makes no progress."""

    rank: Rank
    stack: Stack
    collective: str = ""  # that it waits in
    done: str = ""  # the place where it has nothing more to send
    is_idle: bool = False

    def __str__(self) -> str:
        who = f"Rank {self.rank.number}, after {self.rank.steps} step(s),"
        if self.collective:
            return f"{who} waits in {self.collective}{at(self.stack)}."
        if self.done:
            return f"{who} has reached {self.done}{at(self.stack)}."
        return f"{who} {'is idle' if self.is_idle else 'is busy'}{at(self.stack)}."


def threads_of(rank: Rank) -> Iterator[Path]:
    """Includes the data loader's workers. Leaves out Horovod's threads, which are never idle."""
    for process in [rank.process, *descendants(rank.process)] if rank.process else []:
        for thread in Path(f"/proc/{process}/task").glob("*"):
            if thread.name not in rank.horovods_threads:
                yield thread


def work_of(rank: Rank) -> tuple[float, int]:
    """Seconds of CPU, and bytes read or written, so far."""
    ticks = 0
    transferred = 0
    for thread in threads_of(rank):
        with contextlib.suppress(OSError):
            fields = (thread / "stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:13]))
            transferred += sum(
                map(int, re.findall(r"[rw]char: (\d+)", (thread / "io").read_text()))
            )
    return ticks / os.sysconf("SC_CLK_TCK"), transferred


class Activity:
    """Tracks how long a rank has been idle."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.idle_since = self.measured_at = time.monotonic()
        self.work = work_of(rank)

    def idle_seconds(self) -> float:
        now = time.monotonic()
        if now - self.measured_at >= WINDOW_SECONDS:
            work = work_of(self.rank)
            cpu_share = abs(work[0] - self.work[0]) / (now - self.measured_at)
            if cpu_share > LEAST_CPU_SHARE or abs(work[1] - self.work[1]) > LEAST_BYTES:
                self.idle_since = now
            self.work, self.measured_at = work, now
        return self.measured_at - self.idle_since


def missed_collectives(output: str) -> dict[int, list[str]]:
    """From Horovod's last warning: for each rank, the collectives that it has not sent."""
    _, found, warning = output.rpartition("Missing ranks:")
    lines = re.findall(r"(\d+): \[(.*)\]", warning) if found else []
    return {int(rank): names.removesuffix(" ...").split(", ") for rank, names in lines}


class Standstill:
    """A period in which no rank has taken a step, or entered or left a collective."""

    def __init__(self, readers: list[Reader], log: Path) -> None:
        self.readers = readers
        self.log = log
        self.log_offset = log.stat().st_size
        self.began = time.monotonic()
        self.activities: list[Activity] = []
        self.positions: list[Position] = []
        self.looked_at = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def has_waiting_ranks(self) -> bool:
        return any(position.collective for position in self.positions)

    def __str__(self) -> str:
        return " ".join(map(str, self.positions))

    def is_for_ever(self, patience: float) -> bool:
        """Detects a deadlock when called often. `patience` is the longest sleep to wait for."""
        if self.seconds < 1 or not all(reader.rank.process for reader in self.readers):
            return False
        self.activities = self.activities or [Activity(reader.rank) for reader in self.readers]
        idle_seconds = [activity.idle_seconds() for activity in self.activities]
        if self.seconds < QUIET_SECONDS or time.monotonic() - self.looked_at < WINDOW_SECONDS:
            return False
        self.look([seconds > 0 for seconds in idle_seconds])
        if not self.has_waiting_ranks:
            return False
        for position, seconds in zip(self.positions, idle_seconds):
            sleep_left = position.rank.sleeps_until - time.time()  # below 0 once it has woken
            will_wake = -IDLE_SECONDS < sleep_left < patience - self.seconds
            is_stuck = seconds >= IDLE_SECONDS and not will_wake
            if not (position.collective or position.done or is_stuck):
                return False
        in_one_collective = len({position.collective for position in self.positions}) == 1
        return not in_one_collective or min(idle_seconds) >= IDLE_SECONDS  # or it is under way

    def look(self, are_idle: list[bool]) -> None:
        send([reader.rank.process for reader in self.readers if reader.rank.process], signal.SIGURG)
        time.sleep(0.2)  # for each rank to dump its stack
        with self.log.open("rb") as file:
            file.seek(self.log_offset)
            missed = missed_collectives(file.read().decode(errors="replace"))
        self.positions = [
            position_of(reader, is_idle, missed) for reader, is_idle in zip(self.readers, are_idle)
        ]
        self.looked_at = time.monotonic()


def position_of(reader: Reader, is_idle: bool, missed: dict[int, list[str]]) -> Position:
    rank, status = reader.rank, reader.status()
    position = Position(rank, reader.new_stack(), is_idle=is_idle)
    position.collective = status.get("collective", "")
    position.done = status.get("done", "")
    frames = [frame for frame in position.stack if not is_the_observers(frame)]
    is_in_a_framework = bool(frames and WAITING_PLACES.search(frames[0][0]))
    if position.collective or position.done or not (is_idle and is_in_a_framework):
        return position

    everyones = [name for names in missed.values() for name in names]
    sent = [name for name in everyones if name not in missed.get(rank.number, [])]
    if sent:
        position.collective = sent[0] + " and others" * (len(sent) > 1)
        if "/mxnet/" in frames[0][0]:  # MXNet waits far from the line that sent the collective
            name = re.sub(r"\.noname\.\d+$", ".noname", sent[0])
            position.stack = rank.sent.get(name, position.stack)
    elif rank.library and rank.library.name == "torch.distributed":
        is_backward = "/autograd/" in frames[0][0]
        position.collective = "DDP's all_reduce of the gradients" if is_backward else "a collective"
    elif not (missed or (rank.library and rank.library.is_ours)):
        # A stock Horovod gives no warning under Gloo.
        last = f" (the last one sent was {list(rank.sent)[-1]})" if rank.sent else ""
        position.collective = f"a collective{last}"
    return position
