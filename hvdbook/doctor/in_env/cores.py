"""The cores that a rank may use, and the threads that it would start on them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hvdbook.doctor.in_env.ranks import grouped, named
from hvdbook.envs.cores import cores_in_the_quota
from hvdbook.findings import Finding, listed


def physical_cores(cpus: Iterable[int]) -> int:
    """Counts physical cores. Linux lists the two hardware threads of a core as two CPUs."""
    siblings = set()
    for cpu in cpus:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings.add(path.read_text() if path.exists() else cpu)
    return len(siblings)


def threads_asked_for() -> int | None:
    asked = os.getenv("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() else None


def core_facts(asked: int | None, local_ranks: int) -> dict:
    usable = sorted(os.sched_getaffinity(0))
    host_cores = os.cpu_count() or 1
    quota = cores_in_the_quota()
    share = max(min(min(host_cores, quota or host_cores) // local_ranks, len(usable)), 1)
    return {
        "threads": share if asked is None else asked,
        "threads_set": asked is not None,
        "usable_cores": usable,
        "host_cores": host_cores,
        "quota_cores": quota,
        "on_one_core": physical_cores(usable) == 1 < physical_cores(range(host_cores)),
    }


def check_cores(ranks: list[dict]) -> Iterator[Finding]:
    crowded, unset = [], []
    for host, group in grouped((rank["host"], rank) for rank in ranks).items():
        cores = len({core for rank in group for core in rank["usable_cores"]})
        cores = min(cores, group[0].get("quota_cores") or cores)
        if (threads := sum(rank["threads"] for rank in group)) > cores:
            crowded.append(((threads, cores, cores // len(group)), host))
        elif sum(len(r["usable_cores"]) * (not r["threads_set"]) for r in group) > cores:
            unset.append(cores // len(group))
    for (threads, cores, share), hosts in grouped(crowded).items():
        cause = f"On {listed(hosts)} the ranks run {threads} threads on {cores} core(s)."
        fix = f"Set OMP_NUM_THREADS={share or 1}{'' if share else ', and start fewer ranks'}."
        yield Finding("warning", "too-many-threads", cause, fix)
    if unset:
        cause = "OMP_NUM_THREADS is not set. The Cookbook's scripts divide the cores among the "
        cause += "ranks, but in other scripts each rank starts a thread on every core."
        fix = f"For other scripts, set OMP_NUM_THREADS={min(unset)}."
        yield Finding("note", "threads-unset", cause, fix)
    if bound := [r for r in ranks if r["on_one_core"]]:
        cause = f"Only one core is available to {named(bound)}, for the model, data and Horovod."
        fix = "Pass --bind-to none to mpirun, or --cpus-per-task to srun."
        yield Finding("warning", "bound", cause, fix)
