"""Reads the numbers in a run's metrics.jsonl."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdbook.envs.steps import say
from hvdbook.errors import UserError
from hvdbook.findings import listed

FILE_NAME = "metrics.jsonl"
BOOKKEEPING = {"epoch", "step", "world_size", "val_samples"}
LARGEST = 1e300  # the arithmetic of an axis overflows beyond this


@dataclass(frozen=True)
class Line:
    number: int  # in the file, from 1
    values: dict[str, float]  # NaN stands for any number that cannot be drawn

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for name, value in self.values.items() if name not in BOOKKEEPING}


def numbers_in(value: object, name: str = "") -> Iterator[tuple[str, float]]:
    """Flattens a JSON value. Nested numbers get names such as lr_by_group[0] and loss.box."""
    if isinstance(value, float):
        yield name, value if abs(value) < LARGEST else math.nan
    elif value is None:  # how the scripts log NaN
        yield name, math.nan
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from numbers_in(item, f"{name}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from numbers_in(item, f"{name}.{key}" if name else key)


def parse(text: str) -> dict[str, float] | None:
    """Returns None unless the text is a whole JSON object."""
    try:
        entry = json.loads(text, parse_int=float)
        return dict(numbers_in(entry)) if isinstance(entry, dict) else None
    except (ValueError, RecursionError):
        return None


def locate(run: Path) -> Path:
    if not run.exists():
        raise UserError(f"there is no run {run}. Give a run's folder, or its {FILE_NAME}.")
    if not run.is_dir():
        return run
    if (run / FILE_NAME).exists():
        return run / FILE_NAME
    if inner := sorted(path.parent for path in run.glob(f"*/{FILE_NAME}")):
        raise UserError(f"{run} has no {FILE_NAME}, but these folders do: {listed(inner)}")
    raise UserError(f"{run} has no {FILE_NAME}. A run writes it after its first epoch.")


def read(path: Path) -> list[Line]:
    """Skips a broken line with a warning, since a job that is killed may leave half of one."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    lines, broken = [], []
    for number, row in enumerate(io.StringIO(text, newline=None), 1):
        values = parse(row)
        if values is not None:
            lines.append(Line(number, values))
        elif row.strip():
            broken.append(number)
    if not text.strip():
        raise UserError(f"{path} is empty. A run adds a line to it after each epoch.")
    if not any(line.metrics for line in lines):
        raise UserError(
            f"{path} has no metric to draw. Each line must be a JSON object with numbers, "
            'such as {"epoch": 1, "train_loss": 0.5}.'
        )
    if broken:
        say(f"Warning: skipped line {listed(broken)} of {path}: not a whole JSON object.")
    return lines
