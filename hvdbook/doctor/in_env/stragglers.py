"""Ranks that start, compute or read more slowly than the rest."""

from __future__ import annotations

import time
from collections.abc import Iterator

from hvdbook.doctor.in_env.ranks import LATE_SECONDS, named
from hvdbook.findings import Finding

SLOW_FACTOR = 3  # a rank is slow if the best is this many times as fast


def work_rate() -> float:
    """Rounds of plain arithmetic per second, on whatever share of a core this rank gets."""
    started, rounds = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 1:
        rounds += sum(range(10_000)) > 0
    return rounds / seconds


def check_stragglers(ranks: list[dict]) -> Iterator[Finding]:
    """Every step waits for the slowest rank."""
    longest = max(rank["waited_seconds"] for rank in ranks)
    if late := [rank for rank in ranks if longest - rank["waited_seconds"] > LATE_SECONDS]:
        cause = f"The first rank waited {longest:.0f} s for {named(late)} to start."
        fix = "Check that host for a slow disk or a slow login script. With stock Horovod and "
        fix += "Gloo, a delay of 30 s ends the job."
        yield Finding("warning", "straggler", cause, fix)
    fastest = max(rank["work_per_second"] for rank in ranks)
    if slow := [rank for rank in ranks if rank["work_per_second"] * SLOW_FACTOR < fastest]:
        factor = fastest / max(min(rank["work_per_second"] for rank in slow), 1)
        cause = f"The fastest rank computes {factor:.0f} times as fast as {named(slow)}."
        fix = "Check for other processes that use the same cores."
        yield Finding("warning", "straggler", cause, fix)
    read = [rank for rank in ranks if rank["data"] and not rank["data"]["error"]]
    best = max((rank["data"]["mb_per_second"] for rank in read), default=0)
    # A read of under a second is too short to measure reliably.
    timed = [rank for rank in read if rank["data"]["seconds"] > 1]
    if slow := [rank for rank in timed if rank["data"]["mb_per_second"] * SLOW_FACTOR < best]:
        worst = min(rank["data"]["mb_per_second"] for rank in slow)
        cause = f"The read speed is {worst:.1f} MB/s for {named(slow)}, but {best:.1f} for others."
        yield Finding("warning", "straggler", cause, "Copy the data to a local disk on that host.")
