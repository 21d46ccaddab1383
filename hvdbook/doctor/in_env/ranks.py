"""Who the ranks are, and whether they have found each other."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

from hvdbook.findings import Finding, listed

HOST = os.uname().nodename
LATE_SECONDS = 10  # a rank that keeps the others waiting for longer is late


def grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list]:
    groups: dict[Any, list] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def named(ranks: list[dict]) -> str:
    numbers, hosts = (listed(rank[key] for rank in ranks) for key in ("rank", "host"))
    return f"rank{'s' * (len(ranks) > 1)} {numbers} on {hosts}"


def check_launch(ranks: list[dict]) -> Iterator[Finding]:
    if len(ranks) == 1 and (started := ranks[0]["started"]) > 1:
        cause = f"{started} processes were started, but each is rank 0 of 1, and would train alone."
        fix = "Launch with horovodrun. If Horovod has MPI, you can use mpirun or srun --mpi=pmix."
        yield Finding("error", "alone", cause, fix)
