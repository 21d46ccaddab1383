"""Adds up metrics of any name over batches and ranks, and shows them."""

from __future__ import annotations

import math
import os
import sys
from collections import Counter
from typing import Any

from hvd_utils import ranks
from hvd_utils.guards import check_finite

NOT_SHOWN = ("step", "world_size")  # they are in metrics.jsonl


class Sums:
    """Sums by name. Dividing only at the end counts each sample once, even in unequal shards."""

    def __init__(self) -> None:
        self.totals: Counter = Counter()
        self.pending: list[dict] = []  # reading a tensor waits for its device, so it is put off

    def add(self, **values: Any) -> None:
        """Each value is a number, or a tensor that holds one."""
        self.pending.append({name: detached(value) for name, value in values.items()})

    def local(self) -> Counter:
        for values in self.pending:
            self.totals.update({name: number(value) for name, value in values.items()})
        self.pending.clear()
        return self.totals

    def over_ranks(self) -> Counter:
        """A rank that has had no batch takes part too."""
        totals: Counter = Counter()
        for theirs in ranks.gather(self.local(), "sums"):
            totals.update(theirs)
        return totals

    def divided_by(self, count: str) -> dict:
        """The sums over all ranks, each divided by the one named `count`, and that count."""
        totals = self.over_ranks()
        if not totals[count]:
            sys.exit(f"There is nothing to average, because {count} is 0 on all ranks.")
        return means(totals, count) | {count: int(totals[count])}


class Means:
    """Means by name. Each name has its own count, so some may be added more often than others."""

    def __init__(self, earlier: dict, share: float):
        """Start with a share of what `state_over_ranks` has returned, or of an empty dictionary."""
        self.sums = Sums()
        self.counts = Sums()
        for name, (total, count) in earlier.items():
            self.sums.totals[name] = share * total
            self.counts.totals[name] = share * count

    def add(self, **values: Any) -> None:
        self.sums.add(**values)
        self.counts.totals.update(values.keys())

    def local(self) -> dict:
        return {name: total / self.counts.totals[name] for name, total in self.sums.local().items()}

    def over_ranks(self) -> dict:
        return {name: total / count for name, (total, count) in self.state_over_ranks().items()}

    def state_over_ranks(self) -> dict:
        counts = self.counts.over_ranks()
        return {name: [total, counts[name]] for name, total in self.sums.over_ranks().items()}


def means(totals: Counter, count: str) -> dict:
    return {name: total / totals[count] for name, total in totals.items() if name != count}


def detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value


def number(value: Any) -> float:
    return float(value.asscalar() if hasattr(value, "asscalar") else value)  # MXNet has its own way


def check_losses(metrics: dict) -> None:
    for name, value in metrics.items():
        if "loss" in name and isinstance(value, float):
            check_finite(value)


def plain(value: Any, missing: bool = False) -> Any:
    """The value without tensors and arrays. With `missing`, NaN and infinity become None."""
    if hasattr(value, "asnumpy"):
        value = value.asnumpy().squeeze()
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "numpy"):
        value = value.numpy().tolist()
    if isinstance(value, dict):
        return {name: plain(each, missing) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(each, missing) for each in value]
    if missing and isinstance(value, float) and not math.isfinite(value):
        return None  # JSON cannot hold it
    return value


def in_words(metrics: dict) -> str:
    shown = {name: value for name, value in metrics.items() if name not in NOT_SHOWN}
    return "  ".join(f"{name} {rounded(value)}" for name, value in shown.items())


def rounded(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def show_progress(epoch: int, step: int, steps: int, metrics: dict) -> None:
    """Show a bar on a terminal, and a plain line in a log."""
    line = f"epoch {epoch}  step {step}/{steps}  {in_words(metrics)}"
    if sys.stderr.isatty() or os.getenv("TTY_INTERACTIVE") == "1":  # set by `hvdbook run`
        bar = "#" * (20 * step // steps)
        ranks.log(f"{line}  [{bar:20}]", end="\r")
    else:
        ranks.log(line)
