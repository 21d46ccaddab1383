"""Decides what a plot of runs shows: its x axis, its panels, and the points of each curve."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvdbook.measure.metrics import FILE_NAME, Line

LINE_NUMBER = "line"
SPLIT_PREFIX = re.compile(r"^(train|val|test)[_/.](?=.)")
LIST_INDEX = re.compile(r"(\[\d+\])+$")


@dataclass
class Curve:
    """One metric of one run."""

    run: int  # its index among the runs
    metric: str
    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)  # values without an x, as from --evaluate
    not_finite: int = 0  # how many of its values are NaN or infinite

    def add(self, x: float | None, y: float) -> None:
        if math.isnan(y):
            self.not_finite += 1
        if x is None:
            self.levels.append(y)
            return
        if self.x and x < self.x[-1]:  # the run went back, so leave a gap in the curve
            self.x.append(math.nan)
            self.y.append(math.nan)
        self.x.append(x)
        self.y.append(y)


@dataclass(frozen=True)
class Chart:
    runs: list[str]  # their names in the legend
    axis: str
    panels: dict[str, list[Curve]]  # by title


def legend_names(files: Sequence[Path]) -> list[str]:
    """The shortest ends of the runs' paths that tell all of them apart."""
    paths = [Path(os.path.abspath(file)) for file in files]
    runs = [path.parent if path.name == FILE_NAME else path for path in paths]
    for length in range(1, max(len(run.parts) for run in runs)):
        names = [str(Path(*run.parts[-length:])) for run in runs]
        if len(set(names)) == len(names):
            return names
    return [str(run) for run in runs]


def position(line: Line, axis: str) -> float | None:
    if axis == LINE_NUMBER:
        return line.number
    value = line.values.get(axis, math.nan)
    return None if math.isnan(value) else value


def is_an_evaluation(line: Line) -> bool:
    return "val_samples" in line.values and "epoch" not in line.values


def can_place(lines: Sequence[Line], axis: str) -> bool:
    """A metric may come once without a position, as in a summary. More often, it is a curve."""
    unplaced = [line for line in lines if position(line, axis) is None]
    counts = Counter(
        name for line in unplaced if not is_an_evaluation(line) for name in line.metrics
    )
    return all(count == 1 for count in counts.values())


def logs_within_epochs(lines: Sequence[Line]) -> bool:
    moments = {(position(line, "epoch"), position(line, "step")) for line in lines}
    epochs = [epoch for epoch, step in moments if epoch is not None and step is not None]
    return len(set(epochs)) < len(epochs)


def choose_axis(runs: Sequence[Sequence[Line]]) -> str:
    """All runs share the axis, so it must suit each of them."""
    candidates = ["step", "epoch"] if any(map(logs_within_epochs, runs)) else ["epoch", "step"]
    for axis in candidates:
        is_used = any(position(line, axis) is not None for lines in runs for line in lines)
        if is_used and all(can_place(lines, axis) for lines in runs):
            return axis
    return LINE_NUMBER


def curves_of(run: int, lines: Sequence[Line], axis: str) -> list[Curve]:
    curves: dict[str, Curve] = {}
    for line in lines:
        for metric, value in line.metrics.items():
            curve = curves.setdefault(metric, Curve(run, metric))
            curve.add(position(line, axis), value)
    return list(curves.values())


def panel_of(metric: str) -> str:
    """train_loss and val_loss share the panel "loss". So do the items of a list."""
    return LIST_INDEX.sub("", SPLIT_PREFIX.sub("", metric))


def chart(runs: Mapping[Path, Sequence[Line]]) -> Chart:
    axis = choose_axis(list(runs.values()))
    panels: dict[str, list[Curve]] = {}
    for run, lines in enumerate(runs.values()):
        for curve in curves_of(run, lines, axis):
            panels.setdefault(panel_of(curve.metric), []).append(curve)
    return Chart(legend_names(list(runs)), axis, panels)
