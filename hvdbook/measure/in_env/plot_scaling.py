"""Draws FOLDER/scaling.json as FOLDER/scaling.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

COLOURS = {"data": "#e69f00", "compute": "#0072b2", "allreduce": "#cc79a7"}


def against_ideal(axes: Axes, sizes: list[dict], key: str, ideal: list[float]) -> None:
    ranks, values = [size["ranks"] for size in sizes], [size[key] for size in sizes]
    bars = [[v["median"] - v["min"] for v in values], [v["max"] - v["median"] for v in values]]
    axes.plot(ranks, ideal, "--", color="grey", label="ideal")
    medians, label = [value["median"] for value in values], "median and range"
    axes.errorbar(ranks, medians, bars, marker="o", capsize=4, color="#0072b2", label=label)
    if ranks[-1] > 8 * ranks[0]:
        axes.set_xscale("log", base=2)
    axes.set_xticks(ranks, map(str, ranks))
    axes.set_ylim(0, 1.1 * max(*ideal, *(value["max"] for value in values)))
    axes.legend(frameon=False, loc="lower right")


def shares(axes: Axes, sizes: list[dict]) -> None:
    names, below = [str(size["ranks"]) for size in sizes], [0.0] * len(sizes)
    for part, colour in COLOURS.items():
        heights = [size["step"][part] for size in sizes]
        axes.bar(names, heights, 0.6, bottom=below, color=colour, label=part)
        below = [a + b for a, b in zip(below, heights)]
    axes.set(title="Where a step's time goes", ylim=(0, 1.2), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.legend(frameon=False, loc="upper center", ncols=3, columnspacing=1, handlelength=1)


def main() -> None:
    folder = Path(sys.argv[1])
    result = json.loads((folder / "scaling.json").read_text())
    sizes = result["sizes"]
    timed = [size for size in sizes if size["step"]]
    figure = Figure(figsize=(11 if timed else 8, 3.6), layout="constrained")
    panels = figure.subplots(1, 3 if timed else 2)
    each = sizes[0]["images_per_second"]["median"] / sizes[0]["ranks"]
    against_ideal(panels[0], sizes, "images_per_second", [each * size["ranks"] for size in sizes])
    against_ideal(panels[1], sizes, "efficiency", [1] * len(sizes))
    panels[0].set_title("Images per second")
    panels[1].set_title("Efficiency")
    if timed:
        shares(panels[2], timed)
    for axes in panels:
        axes.set_xlabel("ranks")
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[1:]:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    note = " (ranks outnumber cores)" * bool(result["warnings"])
    figure.suptitle(result["script"] + note, parse_math=False)
    figure.savefig(folder / "scaling.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
