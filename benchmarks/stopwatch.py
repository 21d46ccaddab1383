"""Lets several variants (arms) of some work take turns in one job, inside any environment."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Step = Callable[[], object]
Round = dict[str, list[dict[str, float]]]  # for each arm and turn: seconds per step, and more MB
SECONDS_A_TURN = 0.15


def peak_mb() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def take_turn(step: Step, count: int, hvd: Any) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = peak_mb()
    hvd.allgather_object(None)  # the ranks start together
    started = time.perf_counter()
    for _ in range(count):
        step()
    seconds = (time.perf_counter() - started) / count
    return {"seconds": seconds, "mb": peak_mb() - before}


def take_turns(
    arms: dict[str, Step], turns: int, hvd: Any, prepare: Callable[[str], None] = lambda arm: None
) -> Round:
    """Alternates forwards and backwards, so that drift in the machine's speed favours no arm."""
    for step in arms.values():
        take_turn(step, 2, hvd)  # the framework's first steps are slow
    slowest = max(take_turn(step, 1, hvd)["seconds"] for step in arms.values())
    count = hvd.broadcast_object(math.ceil(SECONDS_A_TURN / slowest))
    results: Round = {arm: [] for arm in arms}
    for turn in range(turns):
        for arm in reversed(arms) if turn % 2 else arms:
            prepare(arm)
            results[arm].append(take_turn(arms[arm], count, hvd))
    return results


def report(results: Round, hvd: Any) -> None:
    if hvd.rank() == 0:
        print("result", json.dumps(results), flush=True)
