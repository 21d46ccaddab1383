"""The flags of a notebook's run, and the command that executes it on one rank."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

from hvdbook.content.catalog import Notebook
from hvdbook.errors import UserError
from hvdbook.files import IN_ENV, PACKAGE

RUNNER = IN_ENV / "notebook.py"
HIDE_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run NOTEBOOK", add_help=False, allow_abbrev=False)
    parser.add_argument("--no-cuda", action="store_true", help="hide the GPUs")
    parser.add_argument(
        "--output-dir",
        type=Path,
        metavar="DIR",
        help="for the executed notebook and its plots (default: a new folder under runs/)",
    )
    return parser


def for_its_own_jobs(ranks: int) -> dict[str, str]:
    """Tells a notebook how many ranks to start, and where `python -m hvdbook` works."""
    return {"HVDBOOK_RANKS": str(ranks), "HVDBOOK_FOLDER": str(PACKAGE.parent)}


def plan(notebook: Notebook, words: Sequence[str], ranks: int) -> tuple[list[str], list[str]]:
    """What goes before `python` on a rank's command line, and what after."""
    args = build_parser().parse_args(words)
    run = f"{notebook.path.stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    target = (args.output_dir or Path("runs", run)) / notebook.path.name
    if os.path.lexists(target):
        raise UserError(f"{target} exists, and will not be overwritten. Change --output-dir.")
    nearest = next(folder for folder in target.parents if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is no folder that you can write. Change --output-dir.")
    variables = dict(HIDE_GPUS) if args.no_cuda else {}
    if notebook.starts_ranks:
        variables.update(for_its_own_jobs(ranks))
    settings = [f"{name}={value}" for name, value in variables.items()]
    return ["env", *settings] if settings else [], [str(RUNNER), str(notebook.path), str(target)]
