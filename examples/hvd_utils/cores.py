"""Divides a host's cores among its ranks. This module can be imported before the framework."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
LOCAL_SIZES = (
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def thread_count(local_ranks: int) -> int:
    """The threads for one rank: its share of the cores, unless OMP_NUM_THREADS is set."""
    chosen = os.getenv("OMP_NUM_THREADS", "").partition(",")[0]
    return int(chosen) if chosen else share_of_cores(local_ranks)


def share_of_cores(local_ranks: int) -> int:
    """A rank that is bound to cores gets at most those."""
    share = int(min(os.cpu_count() or 1, cpu_quota())) // local_ranks
    allowed = len(os.sched_getaffinity(0))
    return max(min(share, allowed), 1)


def ranks_on_this_host() -> int:
    """What hvd.local_size() will be, for use before hvd.init(). Slurm's value looks like 4(x2)."""
    for name in LOCAL_SIZES:
        if os.getenv(name):
            return int(re.split(r"\D", os.environ[name])[0])
    return 1


def cpu_quota() -> float:
    """The limit in cores, as `docker run --cpus` sets it, on our cgroup or on any parent."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            quotas += [quota_of(CGROUPS / controllers / each) for each in [group, *group.parents]]
    return min(quotas)


def quota_of(group: Path) -> float:
    """Version 2 of cgroups has one file for the quota and its period, and version 1 has two."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return int(quota) / int(period)
    return math.inf
