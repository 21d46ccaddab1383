"""A model of how a job would scale. It predicts, and measures nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hvdbook.measure.scaling_report import table

SIZES = (8, 16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class Model:
    step_ms: float  # of one rank that does not communicate
    gradient_mb: float
    latency_ms: float  # of an allreduce of one number, between two ranks
    mb_per_second: float  # of a large allreduce, between two ranks
    overlap: float = 0  # the fraction of a step that can overlap with the allreduce

    def allreduce_ms(self, ranks: int, tree: bool = False) -> float:
        rounds = math.ceil(math.log2(ranks)) if tree else ranks - 1
        megabytes = 2 * (ranks - 1) / ranks * self.gradient_mb  # that each rank sends
        return rounds * self.latency_ms + 1e3 * megabytes / self.mb_per_second

    def efficiency(self, ranks: int, tree: bool = False) -> float:
        waiting = max(self.allreduce_ms(ranks, tree) - self.overlap * self.step_ms, 0)
        return self.step_ms / (self.step_ms + waiting)


def render(model: Model, sizes: Sequence[int]) -> str:
    rows = [["ranks", "ring: allreduce ms", "efficiency", "tree: allreduce ms", "efficiency"]]
    for ranks in sizes:
        rows.append([str(ranks)])
        for tree in (False, True):
            rows[-1].append(f"{model.allreduce_ms(ranks, tree):,.1f}")
            rows[-1].append(f"{model.efficiency(ranks, tree):.0%}")
    return (
        f"A prediction, not a measurement.\n\n{table(rows)}\n\n"
        "Gloo uses a ring; MPI and NCCL can use a tree. Slow ranks and shared links cost extra."
    )
