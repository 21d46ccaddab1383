"""What a watched script is made to believe about its machine: its hosts, and its GPUs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace

from hvdbook.envs import machine
from hvdbook.envs.environments import Environment
from hvdbook.errors import UserError
from hvdbook.launch import hosts, launcher

OF_GPUS = re.compile(r"cuda|nccl|gpu|accelerator", re.IGNORECASE)


@dataclass(frozen=True)
class Stage:
    hosts: tuple[int, ...]  # the number of ranks on each
    gpus: tuple[str, ...] | None = None  # the real ones, in the ranks' order. None changes nothing
    imitates_gpus: bool = False
    recording: str | None = None  # the folder with the batches, in the comparison with one process
    plan: list | None = None  # which of those batches the one process gets

    @property
    def ranks(self) -> int:
        return sum(self.hosts)

    def on_one_host(self) -> Stage:
        return replace(self, hosts=(self.ranks,))

    def with_imitated_gpus(self) -> Stage:
        return replace(self, gpus=(), imitates_gpus=True)

    def launching(self, job: launcher.Job) -> launcher.Job:
        """torchrun is told nothing. Under it, in_env/imitation/hosts.py places the ranks."""
        names = hosts.loopback_names(len(self.hosts))
        slots = ",".join(f"{name}:{count}" for name, count in zip(names, self.hosts))
        is_spread = len(self.hosts) > 1 and not job.uses_torchrun
        return replace(job, ranks=self.ranks, hosts=slots if is_spread else None)


def spawns_its_ranks(job: launcher.Job) -> bool:
    return job.uses_torchrun and bool(job.script.source.calls_to("multiprocessing.spawn"))


def why_one_host(job: launcher.Job) -> str:
    if job.mpi:
        return "MPI cannot imitate a second host. Check with Gloo, or run on real hosts."
    if spawns_its_ranks(job):
        return "The script spawns its own ranks, so they are all on one host."
    return ""


def ranks_on_each_host(job: launcher.Job) -> tuple[int, ...]:
    if job.hosts is None:
        first = job.ranks if why_one_host(job) else (job.ranks + 1) // 2
        return tuple(filter(None, [first, job.ranks - first]))
    slots = hosts.parse(job.hosts, job.ranks)
    if others := [name for name in slots if not hosts.is_loopback(name)]:
        raise UserError(
            f"the check runs on this machine only, and -H names {others[0]}. It imitates two hosts "
            "by default. To choose their sizes, pass something like -H localhost:2,127.0.0.1:2."
        )
    counts: list[int] = []
    for count in slots.values():
        counts.append(min(count, job.ranks - sum(counts)))
    if counts[0] < job.ranks and why_one_host(job):
        raise UserError(f"-H names several hosts. {why_one_host(job)}")
    return tuple(filter(None, counts))


def local_rank_flag(job: launcher.Job) -> str | None:
    """For a script that expects torch.distributed.launch, which passes the local rank as a flag."""
    strings = job.script.source.strings
    if not job.uses_torchrun or "LOCAL_RANK" in strings:
        return None
    return next((flag for flag in ("--local_rank", "--local-rank") if flag in strings), None)


def real_gpus() -> list[str]:
    present = re.findall(r"(?m)^GPU (\d+):", machine.ask(["nvidia-smi", "-L"]) or "")
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return present
    return [name for name in visible.split(",") if name not in ("", "-1")]


def insists_on_gpus(job: launcher.Job) -> bool:
    """Whether it uses a GPU without asking if there is one."""
    source = job.script.source
    uses_one = bool(source.calls_to("cuda", "cuda.set_device")) or "nccl" in source.strings
    asks = source.calls_to("is_available")
    return uses_one and not asks and "--no-cuda" not in job.arguments


def first_stage(job: launcher.Job, environment: Environment) -> Stage:
    stage = Stage(ranks_on_each_host(job))
    gpus = real_gpus() if launcher.on_gpus(job, environment) else []
    if len(gpus) >= job.ranks:
        return replace(stage, gpus=tuple(gpus))
    if gpus or insists_on_gpus(job):
        return stage.with_imitated_gpus()
    return replace(stage, gpus=())
