"""Reads a chart as JSON from stdin, and writes it as a PNG to stdout.

    python plot_curves.py SOFTWARE

hvdbook/measure/curves.py defines the chart. SOFTWARE goes into the picture's metadata.
"""

from __future__ import annotations

import itertools
import json
import math
import sys
import textwrap
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

PANEL_WIDTH, PANEL_HEIGHT, LEGEND_ROW_HEIGHT = 4.4, 3.1, 0.25  # in inches
CHARACTERS_PER_PANEL = 40
LEGEND_KEY_CHARACTERS = 8  # the room that a colour takes before its name
STYLES = [("-", "o"), ("--", "s"), ("-.", "^"), ((0, (5, 1, 1, 1, 1, 1)), "D")]  # line and marker
MOST_MARKERS = 40  # on one curve


def readable(name: str) -> str:
    """Escapes what the font lacks, since names made of empty boxes would all look the same."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    shown = [each if font.get_char_index(ord(each)) else ascii(each)[1:-1] for each in name]
    return textwrap.fill("".join(shown), CHARACTERS_PER_PANEL)


def colours_for(count: int) -> list[Any]:
    if count <= 10:
        return [matplotlib.colormaps["tab10"](index) for index in range(count)]
    return [matplotlib.colormaps["turbo"](index / (count - 1)) for index in range(count)]


def lone_points(values: list[float]) -> list[int]:
    """The points between two gaps. No line reaches them, so only a marker can show them."""
    is_gap = [True, *map(math.isnan, values), True]
    return [index for index in range(len(values)) if is_gap[index] and is_gap[index + 2]]


def draw_curve(axes: Axes, curve: dict, colour: Any, style: tuple) -> None:
    line, marker = style
    x, y = curve["x"], curve["y"]
    marked = None if len(y) <= MOST_MARKERS else lone_points(y)
    axes.plot(x, y, color=colour, linestyle=line, marker=marker, markersize=4, markevery=marked)
    for level in filter(math.isfinite, curve["levels"]):
        axes.axhline(level, color=colour, linestyle=":")


def draw_panel(axes: Axes, title: str, curves: list[dict], colours: list[Any]) -> None:
    metrics = sorted({curve["metric"] for curve in curves})
    metrics.sort(key=lambda name: name.startswith(("val", "test")))  # training gets the solid line
    styles = dict(zip(metrics, itertools.cycle(STYLES)))
    for curve in curves:
        draw_curve(axes, curve, colours[curve["run"]], styles[curve["metric"]])
    axes.set_title(readable(metrics[0] if len(metrics) == 1 else title))
    if 1 < len(metrics) <= len(STYLES):
        keys = [
            Line2D([], [], color="grey", linestyle=line, marker=marker, markersize=4)
            for line, marker in styles.values()
        ]
        axes.legend(keys, [readable(metric) for metric in metrics], frameon=False, handlelength=3)
    if not_finite := sum(curve["not_finite"] for curve in curves):
        axes.set_ylabel(f"NaN or infinite: {not_finite} value(s)", color="firebrick")


def draw_axis(panels: list[Axes], chart: dict) -> None:
    """Gives all panels the same range, so that a curve that ends early is seen to end."""
    curves = [curve for panel in chart["panels"].values() for curve in panel]
    positions = [x for curve in curves for x in curve["x"] if math.isfinite(x)] or [1]
    first, last = min(positions), max(positions)
    margin = (last - first) / 20 or 1
    is_whole = all(x == int(x) for x in positions)
    for axes in panels:
        axes.set(xlabel=chart["axis"], xlim=(first - margin, last + margin))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_whole, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)


def draw(chart: dict) -> Figure:
    count = len(chart["panels"])
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    names = [readable(name) for name in chart["runs"]]
    entry_width = min(max(map(len, names)) + LEGEND_KEY_CHARACTERS, CHARACTERS_PER_PANEL)
    legend_columns = columns * CHARACTERS_PER_PANEL // entry_width
    lines_per_name = max(len(name.splitlines()) for name in names)
    legend_rows = math.ceil(len(names) / legend_columns) * lines_per_name
    legend_height = LEGEND_ROW_HEIGHT * (legend_rows + 1)
    size = PANEL_WIDTH * columns, PANEL_HEIGHT * rows + legend_height
    figure = Figure(figsize=size, layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[legend_height, PANEL_HEIGHT * rows])

    colours = colours_for(len(names))
    keys = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
    top.legend(keys, names, loc="center", ncol=legend_columns, frameon=False)
    panels = [bottom.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes, (title, curves) in zip(panels, chart["panels"].items()):
        draw_panel(axes, title, curves, colours)
    draw_axis(panels, chart)
    return figure


def main() -> None:
    matplotlib.rcdefaults()
    matplotlib.rcParams["text.parse_math"] = False  # a $ in a name starts no formula
    matplotlib.rcParams["axes.formatter.useoffset"] = False
    figure = draw(json.load(sys.stdin))
    figure.savefig(sys.stdout.buffer, format="png", dpi=110, metadata={"Software": sys.argv[1]})


if __name__ == "__main__":
    main()
