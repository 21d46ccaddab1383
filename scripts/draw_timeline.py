"""Draws three steps from the middle of a timeline, for docs/how-to/timeline.md.

python3 -m hvdbook exec pytorch -- python scripts/draw_timeline.py TIMELINE.json PICTURE.png
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"NEGOTIATE": "#e69f00", "GLOO": "#0072b2"}
LABELS = {"NEGOTIATE": "NEGOTIATE_ALLREDUCE", "GLOO": "GLOO_ALLREDUCE"}


def spans(events: list[dict]) -> dict[str, list[tuple[str, float, float]]]:
    """Each tensor's activities, with their start and end in ms."""
    names = {e["pid"]: e["args"].get("name") for e in events if e.get("name") == "process_name"}
    begun, found = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "B":
            begun[event["pid"]].append(event)
        elif event["ph"] == "E":
            start = begun[event["pid"]].pop()
            found[names[event["pid"]]].append((start["name"], start["ts"] / 1e3, event["ts"] / 1e3))
    return found


def main() -> None:
    tensors = spans(json.loads(Path(sys.argv[1]).read_text()))
    rows = [name for name in tensors if name.startswith("allreduce.gradients.")]
    rows.sort(key=lambda name: tensors[name][-1][2])  # the order in which a step sends them
    ends = [end for name, _, end in tensors[rows[-1]] if name == "ALLREDUCE"]
    first, last = ends[len(ends) // 2], ends[len(ends) // 2 + 3]
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    axes = figure.subplots()
    for kind, colour in COLOURS.items():
        for row, tensor in enumerate(rows):
            bars = [(a - first, b - a) for name, a, b in tensors[tensor] if name.startswith(kind)]
            axes.broken_barh(
                bars, (row - 0.3, 0.6), color=colour, label=None if row else LABELS[kind]
            )
    axes.set(xlim=(1, last - first + 1), ylim=(len(rows) - 0.5, -0.5), xlabel="ms")
    axes.set_yticks(range(len(rows)), rows)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(sys.argv[2], dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
