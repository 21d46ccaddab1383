"""The flags of a notebook's run, and the job that executes it on each rank."""

from __future__ import annotations

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.launch.launcher import Job

RUNNER = PACKAGE / "lab/in_env/run_notebook.py"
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


def with_runner(job: Job) -> Job:
    """Python cannot run a notebook, so each rank hands it to the runner."""
    notebook = job.script
    args = build_parser().parse_args(job.arguments)
    run = f"{notebook.path.stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    target = (args.output_dir or Path("runs", run)) / notebook.path.name
    if os.path.lexists(target):
        raise UserError(f"{target} exists, and will not be overwritten. Change --output-dir.")
    nearest = next(folder for folder in target.parents if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is no folder that you can write. Change --output-dir.")
    variables = dict(HIDE_GPUS) if args.no_cuda else {}
    if notebook.starts_ranks:
        variables.update(for_its_own_jobs(job.ranks))
    else:  # where the ranks note which shell commands have been run
        variables["HVDBOOK_COMMANDS"] = str(target.absolute().with_name(f".{run}"))
    return replace(job, runner=[str(RUNNER)], arguments=[str(target)], variables=variables)
