"""Builds the launcher's line for a job, and runs it."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdbook.content.catalog import Notebook, Script
from hvdbook.envs import install, machine
from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.errors import UserError
from hvdbook.launch import elastic, hosts, keras_hint, network, notebooks
from hvdbook.processes import GRACE_SECONDS, exit_status, stop, supervised

STALL_WARNING_SECONDS = 60
STALL_SHUTDOWN_SECONDS = 1800
BATCH_POLICY = ["chrt", "--batch", "0"]
LAUNCHERS = ("horovodrun", "torchrun")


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
    runner: Sequence[str] = ()  # a program, and its words, that runs the script in each rank
    tuned: bool = True  # False leaves the kernel's scheduling as it is
    launcher: str | None = None  # one of LAUNCHERS; None leaves it to the script's calls

    @property
    def uses_torchrun(self) -> bool:
        return self.launcher == "torchrun" if self.launcher else self.script.uses_torchrun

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
    """For launchers under which a script cannot work out its own share."""
    if "OMP_NUM_THREADS" in os.environ:
        return []
    return ["env", f"OMP_NUM_THREADS={max(len(os.sched_getaffinity(0)) // ranks, 1)}"]


def batch_policy(job: Job, environment: Environment) -> list[str]:
    """Where training fills the cores, a thread that wakes should not displace one that works."""
    here = job.hosts is None and job.hosts_file is None  # other hosts may lack chrt
    wanted = job.tuned and here and not on_gpus(job, environment)
    untouched = os.sched_getscheduler(0) == os.SCHED_OTHER
    allowed = wanted and untouched and machine.ask([*BATCH_POLICY, "true"]) is not None
    return BATCH_POLICY if allowed else []


def on_gpus(job: Job, environment: Environment) -> bool:
    """PyTorch's wheels can use a GPU whatever Horovod was built for."""
    return bool(environment.recipe.cuda or job.uses_torchrun) and "--no-cuda" not in job.arguments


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
    return [*before, environment.program("horovodrun"), *flags, *timeline_flags(job), *after]


def is_elastic(job: Job, environment: Environment) -> bool:
    """If asked for; or if the script is written for it, and a worker could be spared."""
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
        raise UserError(f"torchrun starts PyTorch scripts, and {job.script.path.name} is none.")
    if job.mpi or job.hosts is not None or job.asks_for_elastic or job.interfaces or job.timeline:
        raise UserError(
            f"{job.script.path.name} uses torch.distributed, which `run` starts with torchrun on "
            "this machine alone. Give only -np. For several hosts, start torchrun on each. "
            "If it is a Horovod script after all, give --launch-with horovodrun."
        )
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={job.ranks}"]
    # torchrun would give each rank one thread, however many cores there are.
    threads = [] if job.runner else share_cores(job.ranks)
    launcher = [*threads, *batch_policy(job, environment), environment.program("torchrun"), *flags]
    return [*launcher, "--", *job.runner, str(job.script.path), *job.arguments]


def rank_command(job: Job, environment: Environment) -> list[str]:
    before: list[str] = []
    after = [*job.runner, str(job.script.path), *job.arguments]
    if isinstance(job.script, Notebook):
        before, after = notebooks.plan(job.script, job.arguments, job.ranks)
    # Without the --, horovodrun would take a script's --log for an abbreviation of its own flags.
    command = [
        *batch_policy(job, environment),
        *before,
        environment.program("python"),
        "--",
        *after,
    ]
    # mpirun takes a few words for its own wherever they stand, so it must not see them as words.
    if job.mpi and any(re.fullmatch(r":|--?g?mca|--?am|--?tune|", word) for word in after):
        return ["sh", "-c", f"exec {shlex.join(command)}"]
    return command


def whole_command(job: Job, environment: Environment) -> list[str]:
    if isinstance(job.script, Notebook) and job.asks_for_elastic:
        raise UserError("a notebook cannot be elastic. Leave out --min-np and --hosts-from.")
    if job.uses_torchrun:
        return torchrun(job, environment)
    if not (isinstance(job.script, Notebook) and job.script.starts_ranks):
        return [*horovodrun(job, environment), *rank_command(job, environment)]
    if job.mpi or job.hosts is not None or job.timeline:
        raise UserError(
            f"{job.script.path.name} starts its own ranks. "
            "Leave out -H and --mpi, and --timeline-filename."
        )
    return rank_command(job, environment)


def prepare(job: Job) -> tuple[list[str], Environment]:
    """The job's line, and its environment, which is set up if need be."""
    if job.mpi and not machine.find_mpi():
        raise UserError(
            "--mpi needs mpirun, mpicxx and MPI's headers (sudo apt install openmpi-bin "
            "libopenmpi-dev), and HOROVOD_WITHOUT_MPI unset. Or leave out --mpi, for Gloo."
        )
    environment = Environment.locate(FRAMEWORKS[job.script.framework])
    command = whole_command(job, environment)  # first, so that a bad word costs no set-up
    return command, install.ensure(environment.recipe)


def run(job: Job) -> int:
    """Print the line, run it, and return the job's exit status."""
    command, environment = prepare(job)
    variables = environment.variables()
    if sys.stdout.isatty():  # the ranks write to pipes, and cannot tell
        variables.setdefault("TTY_INTERACTIVE", "1")
    if job.timeline:  # Horovod would only log that it cannot write there, and train on
        job.timeline.parent.mkdir(parents=True, exist_ok=True)
        job.timeline.touch()
        job.timeline.unlink()
    print(shlex.join(command), flush=True)
    if keras_hint.may_apply(job.script.framework, variables):
        status = run_under_keras_3(command, variables)
    else:
        with supervised(command, env=variables) as process:
            status = exit_status(process.wait())
    if job.timeline and job.timeline.exists():
        print(f"Timeline: {job.timeline}. Open it in Perfetto, or in chrome://tracing.")
    return status


def run_under_keras_3(command: list[str], variables: dict[str, str]) -> int:
    with supervised(command, env=variables, stderr=subprocess.PIPE) as process:
        assert process.stderr
        listener = keras_hint.Listener(process.stderr)
        listener.start()
        try:
            status = exit_status(process.wait())
        finally:
            stop(process)
            listener.join(GRACE_SECONDS)  # for the ranks' last words, after Ctrl-C too
    if status and listener.has_heard_an_idiom():
        print(keras_hint.HINT, file=sys.stderr)
    return status


def rank_outputs(output: str) -> list[str]:
    """Each rank's stdout, and last what has no tag that we know, as under MPICH or torchrun.

    A launcher tags each piece of a rank's output, and may put another rank's between them.
    """
    pieces = re.split(r"\[(?:\d+,)?(\d+)\]<(stdout|stderr)>:", output)
    streams: dict[str, list[str]] = {}
    for rank, kind, text in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        if kind == "stdout":
            streams.setdefault(rank, []).append(text)
    return [*map("".join, streams.values()), pieces[0]]
