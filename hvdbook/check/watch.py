"""Runs a script on real ranks, with files protected, and stops it when enough has been seen."""

from __future__ import annotations

import contextlib
import enum
import json
import re
import signal
import subprocess
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hvdbook.check import sandbox
from hvdbook.check.limits import Limits
from hvdbook.check.reader import Reader
from hvdbook.check.records import Library, Rank
from hvdbook.check.stage import Stage, local_rank_flag, spawns_its_ranks
from hvdbook.check.stalls import Standstill
from hvdbook.envs.cores import usable_cores
from hvdbook.envs.environments import Environment
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.launch import launcher
from hvdbook.processes import descendants, exit_status, send, supervised

OBSERVER = PACKAGE / "check/in_env/observe.py"
POLL_SECONDS = 0.1
FEWEST_STEPS = 5  # before --seconds may stop the script
SETTLING_SECONDS = 5  # for the other ranks to get as far as one that has stopped
LOG_BYTES = 20_000


class Ending(enum.Enum):
    FINISHED = "the script ended"
    STEPS = "it was stopped at the limit of --steps"
    SECONDS = "it was stopped at the limit of --seconds"
    STALLED = "it stalled"
    TIMEOUT = "it made no progress for longer than --timeout"
    CRASHED = "it crashed"
    REFUSED = "it was refused a write to a real file"
    FULL = "TMPDIR was full"
    NOT_DISTRIBUTED = "it turned out not to be distributed"
    SESSION = "it turned out to use a TensorFlow 1 session"


@dataclass
class Observations:
    ranks: list[Rank]
    stage: Stage
    ending: Ending
    start_seconds: float  # until the first step
    seconds_per_step: float
    standstill: Standstill  # the last one
    status: int | None  # of the job, if it ended by itself
    output: str  # the end of the job's output
    protection: list[str]  # what has kept it from changing real files
    sees_writes: bool

    @property
    def steps(self) -> int:
        return max(rank.steps for rank in self.ranks)

    @property
    def library(self) -> Library | None:
        return next((rank.library for rank in self.ranks if rank.library), None)

    def has(self, trait: str) -> bool:
        return any(trait in rank.traits for rank in self.ranks)


class Watch:
    def __init__(self, scratch: Path, ranks: int, limits: Limits, log: Path) -> None:
        self.scratch = scratch
        self.limits = limits
        self.log = log
        self.readers = [Reader(scratch, number) for number in range(ranks)]
        self.ranks = [reader.rank for reader in self.readers]
        self.progress: list[tuple] = []
        self.standstill = Standstill(self.readers, log)
        self.first_step_at: float | None = None

    def read(self) -> None:
        for reader in self.readers:
            reader.read()
        progress = [(each.rank.steps, each.rank.has_ended, each.status()) for each in self.readers]
        if progress != self.progress:
            self.progress = progress
            self.standstill = Standstill(self.readers, self.log)
        if self.first_step_at is None and any(rank.steps for rank in self.ranks):
            self.first_step_at = time.monotonic()

    def is_time_up(self) -> bool:
        if self.first_step_at is None or max(rank.steps for rank in self.ranks) < FEWEST_STEPS:
            return False
        return time.monotonic() - self.first_step_at > self.limits.seconds

    def ending(self, status: int | None) -> Ending | None:
        """None while the job should go on."""
        standstill = self.standstill
        has_settled = standstill.seconds > SETTLING_SECONDS
        if any(rank.crash is not None for rank in self.ranks):
            return Ending.CRASHED
        if any(rank.session for rank in self.ranks):
            return Ending.SESSION
        if len(self.ranks) > 1 and any(rank.steps and not rank.library for rank in self.ranks):
            return Ending.NOT_DISTRIBUTED
        if all(rank.has_ended for rank in self.ranks):
            return Ending.FINISHED if status is not None or has_settled else None
        if status is not None:
            return Ending.CRASHED if status else Ending.FINISHED
        if any(rank.has_enough for rank in self.ranks):
            have_stopped = all(rank.has_enough or rank.has_ended for rank in self.ranks)
            return Ending.STEPS if have_stopped or has_settled else None
        if standstill.is_for_ever(self.limits.timeout):
            self.read()  # the job may have moved on while we looked
            return Ending.STALLED if self.standstill is standstill else None
        # A pause may be the start of a stall, so keep watching until it ends.
        is_harmless = bool(standstill.positions) and not standstill.has_waiting_ranks
        if self.is_time_up() and (standstill.seconds < POLL_SECONDS or is_harmless):
            return Ending.SECONDS
        return Ending.TIMEOUT if standstill.seconds > self.limits.timeout else None

    def follow(self, process: subprocess.Popen) -> Ending:
        while True:
            time.sleep(POLL_SECONDS)
            if sandbox.is_full(self.scratch):
                return Ending.FULL
            status = process.poll()  # first, so that the ranks' last records are not missed
            self.read()
            if ending := self.ending(status):
                return ending

    def kill_the_ranks(self) -> None:
        """Uses SIGKILL, since a script's SIGTERM handler could keep training or reporting."""
        processes = {rank.process for rank in self.ranks}
        send([process for process in descendants() if process in processes], signal.SIGKILL)


def end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_BYTES, 0))
        return file.read().decode(errors="replace")


def cause_of_a_crash(ranks: list[Rank], output: str, is_protected: bool) -> Ending:
    """The sandbox's own limits must not be blamed on the script."""
    tracebacks = "".join(rank.crash or "" for rank in ranks) or output
    messages = re.sub(r"(?m)^ .*", "", tracebacks)  # without the frames
    lacks_room = any(text in messages for text in sandbox.NO_ROOM)
    if is_protected and lacks_room and not sandbox.OF_SHARED_MEMORY.search(messages):
        return Ending.FULL
    refused = [str(path) for rank in ranks for path in rank.refused]
    if refused and any(text in messages for text in [*sandbox.REFUSALS, *refused]):
        return Ending.REFUSED
    return Ending.CRASHED


def observe(
    job: launcher.Job,
    environment: Environment,
    limits: Limits,
    stage: Stage,
    scratch: Path | None = None,
) -> Observations:
    """Pass an empty scratch folder to keep what the job leaves in it."""
    job = stage.launching(job)
    threads = max(usable_cores() // job.ranks, 1)
    variables = {"OMP_NUM_THREADS": str(threads), **environment.variables()}
    variables |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    with contextlib.ExitStack() as stack:
        scratch = scratch or stack.enter_context(sandbox.scratch_folder())
        settings = {"folder": str(scratch), "ranks": job.ranks, "steps": limits.steps}
        settings |= {"local_rank_flag": local_rank_flag(job), "spawns": spawns_its_ranks(job)}
        job = replace(job, runner=[str(OBSERVER), json.dumps(settings | asdict(stage))])
        command = launcher.whole_command(job, environment)
        command = sandbox.confined(command, job, scratch, limits.protects_files)
        log = scratch / "output.log"
        file = stack.enter_context(log.open("wb"))
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        watch = Watch(scratch, job.ranks, limits, log)
        process = stack.enter_context(supervised(command, env=variables, **streams))
        stack.callback(watch.kill_the_ranks)

        started = time.monotonic()
        ending = watch.follow(process)
        start_seconds = (watch.first_step_at or started) - started
        training_seconds = time.monotonic() - started - start_seconds
        if ending is Ending.CRASHED:
            time.sleep(0.5)  # for its last output to get through the launcher
        status = None if process.poll() is None else exit_status(process.returncode)
        output = end_of(log).replace(str(scratch / "view"), "")
        try:
            facts = json.loads((scratch / "sandbox.json").read_text())
        except (FileNotFoundError, ValueError):  # the sandbox has not started the job
            is_full = ending is Ending.FULL or any(text in output for text in sandbox.NO_ROOM)
            raise UserError(sandbox.no_room() if is_full else output.strip()) from None
        for reader in watch.readers:
            reader.read_writes()
        if ending is Ending.CRASHED:
            ending = cause_of_a_crash(watch.ranks, output, limits.protects_files)
        return Observations(
            watch.ranks,
            stage,
            ending,
            start_seconds,
            training_seconds / max(1, *(rank.steps for rank in watch.ranks)),
            watch.standstill,
            status,
            output,
            facts["protection"],
            facts["sees_writes"],
        )
