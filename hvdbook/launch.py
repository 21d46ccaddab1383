"""Builds the horovodrun line for a job, and runs it."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hvdbook import install, machine, notebooks
from hvdbook.catalog import Notebook, Script
from hvdbook.environments import Environment
from hvdbook.errors import UserError
from hvdbook.processes import exit_status, supervised
from hvdbook.recipes import FRAMEWORKS

STALL_WARNING_SECONDS = 60
STALL_SHUTDOWN_SECONDS = 1800


@dataclass(frozen=True)
class Job:
    script: Script
    arguments: Sequence[str]
    ranks: int
    hosts: str | None = None
    mpi: bool = False


def check_hosts(hosts: str, ranks: int) -> None:
    """Horovod pastes host names into shell commands, so they must be names and no more."""
    slots = 0
    for entry in hosts.split(","):
        if not (match := re.fullmatch(r"\w[\w.-]*:([1-9][0-9]*)", entry, re.ASCII)):
            raise UserError(f"-H takes HOST:SLOTS pairs, such as node1:4,node2:4, not {entry!r}.")
        slots += int(match[1])
    if slots < ranks:
        raise UserError(f"-np asks for {ranks} processes, and -H has slots for only {slots}.")


def seconds(variable: str, default: int) -> int:
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal():
        raise UserError(f"{variable} must be a whole number of seconds, not {value!r}.")
    return int(value)


def stall_flags() -> list[str]:
    shutdown = seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", STALL_SHUTDOWN_SECONDS)
    # Horovod ignores a shutdown time that comes before the warning. 0 means never.
    default_warning = min(STALL_WARNING_SECONDS, shutdown or STALL_WARNING_SECONDS)
    warning = seconds("HOROVOD_STALL_CHECK_TIME_SECONDS", default_warning)
    return [
        f"--stall-check-warning-time-seconds={warning}",
        f"--stall-check-shutdown-time-seconds={shutdown}",
    ]


def launcher_flags(job: Job) -> list[str]:
    flags = ["-np", str(job.ranks)]
    if job.hosts is not None:
        check_hosts(job.hosts, job.ranks)
        flags += ["-H", job.hosts]
    return [*flags, "--mpi" if job.mpi else "--gloo", *stall_flags()]


def rank_command(job: Job, environment: Environment) -> list[str]:
    before: list[str] = []
    after = [str(job.script.path), *job.arguments]
    if isinstance(job.script, Notebook):
        before, after = notebooks.plan(job.script, job.arguments, job.ranks)
    # Without the --, horovodrun would take a script's --log for an abbreviation of its own flags.
    command = [*before, environment.program("python"), "--", *after]
    # mpirun takes a few words for its own wherever they stand, so it must not see them as words.
    if job.mpi and any(re.fullmatch(r":|--?g?mca|--?am|--?tune|", word) for word in after):
        return ["sh", "-c", f"exec {shlex.join(command)}"]
    return command


def whole_command(job: Job, environment: Environment) -> list[str]:
    if not (isinstance(job.script, Notebook) and job.script.starts_ranks):
        launcher = [environment.program("horovodrun"), *launcher_flags(job)]
        return [*launcher, *rank_command(job, environment)]
    if job.mpi or job.hosts is not None:
        raise UserError(f"{job.script.path.name} starts its own ranks. Leave out -H and --mpi.")
    return rank_command(job, environment)


def run(job: Job) -> int:
    """Set up if need be, print the line, run it, and return the job's exit status."""
    if job.mpi and not machine.find_mpi():
        raise UserError(
            "--mpi needs mpirun, mpicxx and MPI's headers (sudo apt install openmpi-bin "
            "libopenmpi-dev), and HOROVOD_WITHOUT_MPI unset. Or leave out --mpi, for Gloo."
        )
    environment = Environment.locate(FRAMEWORKS[job.script.framework])
    command = whole_command(job, environment)  # first, so that a bad word costs no set-up
    install.ensure(environment.recipe)
    variables = environment.variables()
    if sys.stdout.isatty():  # the ranks write to pipes, and cannot tell
        variables.setdefault("TTY_INTERACTIVE", "1")
    print(shlex.join(command), flush=True)
    with supervised(command, env=variables) as process:
        return exit_status(process.wait())
