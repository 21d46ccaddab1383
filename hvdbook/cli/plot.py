"""hvdbook plot"""

from __future__ import annotations

import argparse
from pathlib import Path

from hvdbook.cli.common import Command
from hvdbook.measure import plotting


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or its metrics.jsonl")
    where = f"the picture to write or replace (default: {plotting.DEFAULT_OUTPUT})"
    add("--output", type=Path, metavar="FILE.png", help=where)
    add("--use-env", type=Path, metavar="DIR", help="draw with this environment's matplotlib")


def plot(args: argparse.Namespace) -> int:
    """Draw the training curves of one or more runs.

    Every metric in metrics.jsonl gets a panel, and every run a colour. A run may still be going.

    examples:
      hvdbook plot runs/first
      hvdbook plot runs/first runs/second --output comparison.png
    """
    picture = plotting.plot(args.runs, args.output, args.use_env)
    print(f"Plot: {picture}")
    return 0


PLOT = Command("plot", plot, add_flags)
