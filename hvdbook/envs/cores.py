"""How many cores a job may use: those that it is bound to, within its cgroup's quota."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def quota_of(group: Path) -> float:
    """The quota in cores. cgroups v2 has one file for it, and v1 has two."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return int(quota) / int(period)
    return math.inf


def cpu_quota() -> float:
    """The quota in cores that `docker run --cpus` or a scheduler set on our group or a parent."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            quotas += [quota_of(CGROUPS / controllers / each) for each in [group, *group.parents]]
    return min(quotas)


def cores_in_the_quota() -> int | None:
    quota = cpu_quota()
    return None if quota == math.inf else max(int(quota), 1)


def usable_cores() -> int:
    bound_to = len(os.sched_getaffinity(0))
    return min(bound_to, cores_in_the_quota() or bound_to)
