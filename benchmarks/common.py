"""The command line and the verdicts that the benchmarks share."""

from __future__ import annotations

import argparse
import inspect
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from hvdbook.cli.flags import positive
from hvdbook.errors import Interrupted, UserError
from hvdbook.processes import raise_on_signals


def judged(ratio: dict | None, least: float | None = None, most: float | None = None) -> str:
    if ratio and least:
        return f">= {least:.2f}: {'met' if ratio['median'] >= least else 'MISSED'}"
    if ratio and most:
        return f"<= {most:.2f}: {'met' if ratio['median'] <= most else 'MISSED'}"
    return ""


def add_photos(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, default=os.getenv("PHOTOS") or None, metavar="DIR")


def main_with(
    bench: Callable[[argparse.Namespace, Path], None],
    description: str,
    names: list[str],
    add_flags: Callable[[argparse.ArgumentParser], None] = lambda parser: None,
) -> None:
    """Calls the benchmark with its flags, and a new folder for its logs and data."""
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=raw)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(names)}")
    parser.add_argument("--rounds", type=positive, default=5, help="number of rounds (default: 5)")
    add_flags(parser)
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"{min(unknown)} is not one of {', '.join(names)}")
    name = f"bench-{Path(inspect.getfile(bench)).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    raise_on_signals()
    try:
        (folder := Path("runs", name)).mkdir(parents=True)
        bench(args, folder.absolute())
    except (UserError, OSError) as error:
        sys.exit(f"benchmark: {error}")
    except Interrupted as stop:
        sys.exit(128 + stop.signum)
    print(f"Logs and data: {folder}\n")
