"""Builds the launcher's command for a job, and runs it."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvdbook.content.catalog import Notebook, Script
from hvdbook.envs import extras, install, machine
from hvdbook.envs.cores import usable_cores
from hvdbook.envs.environments import Environment, UsersEnvironment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.launch import elastic, hosts, keras_hint, network
from hvdbook.launch.monitoring import monitor

TORCHRUN = PACKAGE / "launch/in_env/torchrun.py"
STALL_WARNING_SECONDS = 60
STALL_SHUTDOWN_SECONDS = 1800
BATCH_POLICY = ["chrt", "--batch", "0"]
# The output tag of Gloo's launcher, Open MPI 4 and Open MPI 5. Open MPI 5 adds a space.
TAG = r"\[(?:[\w.@-]+,)?(\d+)\]<(stdout|stderr)>:"
LAUNCHERS = ("horovodrun", "torchrun", "python")


@dataclass(frozen=True)
class Job:
    script: Script
    arguments: Sequence[str]
    ranks: int
    hosts: str | None = None
    mpi: bool = False
    min_ranks: int | None = None
    hosts_file: Path | None = None
    interfaces: str | None = None
    timeline: Path | None = None
    runner: Sequence[str] = ()  # a program, with arguments, that runs the script in each rank
    variables: Mapping[str, str] = field(default_factory=dict)  # set in each rank
    tuned: bool = True  # False leaves the kernel's scheduling as it is
    launcher: str | None = None  # one of LAUNCHERS; None detects it from the script's calls
    use_env: Path | None = None  # the user's own environment, instead of ours

    @property
    def uses_torchrun(self) -> bool:
        return self.launcher == "torchrun" if self.launcher else self.script.uses_torchrun

    @property
    def starts_its_own_ranks(self) -> bool:
        if isinstance(self.script, Notebook):
            return self.script.starts_ranks
        return self.launcher == "python" if self.launcher else self.script.starts_ranks

    @property
    def asks_for_elastic(self) -> bool:
        return bool(self.min_ranks or self.hosts_file)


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


def share_cores(ranks: int) -> list[str]:
    """Sets the thread count, for launchers under which a script cannot compute its own."""
    if "OMP_NUM_THREADS" in os.environ:
        return []
    return ["env", f"OMP_NUM_THREADS={max(usable_cores() // ranks, 1)}"]


def batch_policy(job: Job, environment: Environment) -> list[str]:
    """When training uses all cores, a thread that wakes up should not preempt a busy one."""
    here = job.hosts is None and job.hosts_file is None  # other hosts may lack chrt
    wanted = job.tuned and here and not on_gpus(job, environment)
    untouched = os.sched_getscheduler(0) == os.SCHED_OTHER
    allowed = wanted and untouched and machine.ask([*BATCH_POLICY, "true"]) is not None
    return BATCH_POLICY if allowed else []


def on_gpus(job: Job, environment: Environment) -> bool:
    """PyTorch's wheels can use a GPU whatever Horovod was built for."""
    are_hidden = "--no-cuda" in job.arguments or job.variables.get("CUDA_VISIBLE_DEVICES") == ""
    return (environment.may_use_gpus or job.uses_torchrun) and not are_hidden


def timeline_flags(job: Job) -> list[str]:
    if job.timeline is None:
        return []
    if os.path.lexists(job.timeline):
        raise UserError(f"{job.timeline} exists already. Give the timeline another name.")
    return [f"--timeline-filename={job.timeline.absolute()}", "--timeline-mark-cycles"]


def horovodrun(job: Job, environment: Environment) -> list[str]:
    before: list[str] = []
    where: list[str] = []
    local = True
    if is_elastic(job, environment):
        if job.mpi:
            raise UserError("an elastic job needs Gloo. Leave out --mpi.")
        where, local = elastic.plan(job.ranks, job.min_ranks, job.hosts, job.hosts_file)
        # A file can grow, and workers keep the threads that they started with.
        most = sys.maxsize if job.hosts_file else job.ranks
        before = share_cores(most) if local else []
    elif job.hosts is not None:
        local = all(map(hosts.is_loopback, hosts.parse(job.hosts, job.ranks)))
        where = ["-H", job.hosts]
    if not local:
        before = network.keepalive() if job.mpi else []
        where += network.launcher_flags(job.interfaces)
    elif job.interfaces:
        raise UserError("--network-interface is for a job with other hosts. Name them with -H.")
    flags = ["-np", str(job.ranks), *where, "--mpi" if job.mpi else "--gloo", *stall_flags()]
    after = network.choose_interface(job.interfaces) if job.interfaces else []
    if job.mpi and local:
        after = network.SHARED_MEMORY_ONLY
    return [*before, environment.program("horovodrun"), *flags, *timeline_flags(job), *after]


def is_elastic(job: Job, environment: Environment) -> bool:
    """True if requested, or if the script is elastic and the job could survive losing a worker."""
    if job.asks_for_elastic:
        return True
    if job.runner:  # a measured job must keep its size
        return False
    if job.hosts is not None:
        return job.script.is_elastic and "," in job.hosts and not job.mpi
    # On one machine every elastic worker has local rank 0, and so all would take one GPU.
    return job.script.is_elastic and job.ranks > 1 and not (job.mpi or on_gpus(job, environment))


def torchrun(job: Job, environment: Environment) -> list[str]:
    is_pytorch_script = job.script.framework == "pytorch" and not isinstance(job.script, Notebook)
    if job.launcher and not is_pytorch_script:
        raise UserError(f"torchrun starts PyTorch scripts, and {job.script.path.name} is not one.")
    if job.mpi or job.hosts is not None or job.asks_for_elastic or job.interfaces or job.timeline:
        raise UserError(
            f"{job.script.path.name} uses torch.distributed, so `run` starts it with torchrun, on "
            "this machine only. Pass only -np. For several hosts, start torchrun on each host. "
            "If it is actually a Horovod script, pass --launch-with horovodrun."
        )
    on_loopback = [environment.program("python"), str(TORCHRUN)]
    # torchrun would give each rank one thread, however many cores there are.
    threads = [] if job.runner else share_cores(job.ranks)
    launcher = [*threads, *batch_policy(job, environment), *on_loopback]
    script = [*job.runner, str(job.script.path), *job.arguments]
    return [*launcher, f"--nproc-per-node={job.ranks}", "--", *script]


def rank_command(job: Job, environment: Environment) -> list[str]:
    settings = [f"{name}={value}" for name, value in job.variables.items()]
    before = ["env", *settings] if settings else []
    after = [*job.runner, str(job.script.path), *job.arguments]
    # Without the --, horovodrun would take a script's --log for an abbreviation of its own flags.
    command = [
        *batch_policy(job, environment),
        *before,
        environment.program("python"),
        "--",
        *after,
    ]
    # mpirun interprets some arguments wherever they appear, so hide them in a shell command.
    if job.mpi and any(re.fullmatch(r":|--?g?mca|--?am|--?tune|", word) for word in after):
        return ["sh", "-c", f"exec {shlex.join(command)}"]
    return command


def driver_command(job: Job, environment: Environment) -> list[str]:
    """For a script that has Ray or Spark start its ranks."""
    name = job.script.path.name
    if job.runner:
        raise UserError(
            f"{name} starts its own ranks, so they cannot be observed. Make it call its training "
            "function directly if HOROVOD_RANK is set, as the recipe pytorch_ray does. Then pass "
            "--launch-with horovodrun."
        )
    if job.asks_for_elastic or job.interfaces:
        raise UserError(f"{name} starts its own ranks. Give only -np, and the script's flags.")
    ranks = ["--num-proc", str(job.ranks)] if job.script.takes("--num-proc") else []
    return [environment.program("python"), "--", str(job.script.path), *ranks, *job.arguments]


def whole_command(job: Job, environment: Environment) -> list[str]:
    if isinstance(job.script, Notebook) and job.asks_for_elastic:
        raise UserError("a notebook cannot be elastic. Leave out --min-np and --hosts-from.")
    if job.uses_torchrun:
        return torchrun(job, environment)
    if not job.starts_its_own_ranks:
        return [*horovodrun(job, environment), *rank_command(job, environment)]
    if job.mpi or job.hosts is not None or job.timeline:
        raise UserError(
            f"{job.script.path.name} starts its own ranks. "
            "Leave out -H and --mpi, and --timeline-filename."
        )
    if isinstance(job.script, Notebook):
        return rank_command(job, environment)
    return driver_command(job, environment)


def prepare(job: Job) -> tuple[list[str], Environment]:
    """Returns the job's command and its environment, which is set up first if necessary."""
    if job.use_env:
        environment = UsersEnvironment.at(job.use_env, job.script.framework)
        return whole_command(job, environment), environment
    if job.mpi and not machine.find_mpi():
        raise UserError(
            "--mpi needs mpirun, mpicxx and MPI's headers (sudo apt install openmpi-bin "
            "libopenmpi-dev), and HOROVOD_WITHOUT_MPI unset. Or leave out --mpi, for Gloo."
        )
    environment = Environment.locate(FRAMEWORKS[job.script.framework])
    command = whole_command(job, environment)  # first, so that a bad flag fails before set-up
    environment = install.ensure(environment.spec)
    extras.provide(job.script.source.sure_imports, job.script.path, environment)
    return command, environment


def run(job: Job) -> int:
    """Print the command, run it, and return the job's exit status."""
    command, environment = prepare(job)
    variables = environment.variables()
    if sys.stdout.isatty():  # the ranks write to pipes, and cannot tell
        variables.setdefault("TTY_INTERACTIVE", "1")
    if job.timeline:  # Horovod would only log that it cannot write there, and train on
        job.timeline.parent.mkdir(parents=True, exist_ok=True)
        job.timeline.touch()
        job.timeline.unlink()
    print(shlex.join(command), flush=True)
    is_keras_3 = keras_hint.may_apply(job.script.framework, variables)
    status, last_errors = monitor(
        command,
        variables,
        is_mpirun=job.mpi,
        is_local=is_local(job),
        keeps_errors=is_keras_3,
        is_driver=job.starts_its_own_ranks,
    )
    if status and keras_hint.SIGNS.search(last_errors):
        print(keras_hint.HINT, file=sys.stderr)
    if job.timeline and job.timeline.exists():
        print(f"Timeline: {job.timeline}. Open it in Perfetto, or in chrome://tracing.")
    return status


def is_local(job: Job) -> bool:
    if job.hosts_file:
        return all(map(hosts.is_loopback, elastic.read_hosts(job.hosts_file, job.ranks)))
    return job.hosts is None or all(map(hosts.is_loopback, hosts.parse(job.hosts, job.ranks)))


def rank_outputs(output: str) -> list[str]:
    """Returns each rank's stdout, followed by untagged output, as from MPICH or torchrun.

    A launcher tags each piece of a rank's output, and may interleave pieces from different ranks.
    """
    pieces = re.split(TAG, output)
    streams: dict[str, list[str]] = {}
    for rank, kind, text in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        if kind == "stdout":
            streams.setdefault(rank, []).append(text)
    return [*map("".join, streams.values()), pieces[0]]
