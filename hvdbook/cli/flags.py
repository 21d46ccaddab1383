"""The flags that several commands have, and the types of their values."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.launch.launcher import LAUNCHERS

MOST_RANKS = 1_000_000
FRAMEWORK_HELP = ", ".join(FRAMEWORKS)
ENVIRONMENT_HELP = f"{FRAMEWORK_HELP}; jupyter, for lab; or tools, for tests and docs"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def sizes(text: str) -> list[int]:
    found = [positive(word.strip()) for word in text.split(",")]
    if max(found) > MOST_RANKS:
        raise argparse.ArgumentTypeError(f"must be at most {MOST_RANKS}")
    return sorted(set(found))


def between(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:g} to {most:g}, not {text!r}")
        return float(text)

    return number


def add_placement(add: Callable[..., argparse.Action]) -> None:
    count = "the number of processes (default: 2)"
    add("-np", dest="ranks", type=positive, default=2, metavar="N", help=count)
    add_hosts(add)


def add_hosts(add: Callable[..., argparse.Action]) -> None:
    add("-H", dest="hosts", help="comma-separated HOST:SLOTS pairs (default: this machine)")
    add("--mpi", action="store_true", help="launch with MPI instead of Gloo")
    names = "comma-separated interfaces to use, if their names differ between hosts"
    add("--network-interface", dest="interfaces", metavar="NAMES", help=names)


def add_overrides(add: Callable[..., argparse.Action]) -> None:
    """Adds the flags that override what is detected from the script."""
    add("--framework", choices=FRAMEWORKS, help="default: detected from the script's imports")
    add("--launch-with", choices=LAUNCHERS, help="default: detected from the script's calls")


def add_use_env(add: Callable[..., argparse.Action]) -> None:
    add("--use-env", type=Path, metavar="DIR", help="your venv or conda environment, with Horovod")
