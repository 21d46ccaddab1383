"""hvdbook new"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from hvdbook.cli.common import Command, program_name
from hvdbook.content import catalog, scaffold


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="a name that `list` shows")
    add("folder", type=Path, metavar="DIR", help="where to copy it; created if it is missing")
    batch = "also copy a Slurm batch script (default: cpu)"
    add("--slurm", nargs="?", const="cpu", choices=["cpu", "gpu"], help=batch)


def new(args: argparse.Namespace) -> int:
    """Copy an example as a starting point for your own training script.

    A script is copied to DIR, the modules that it imports to DIR/hvd_utils, and its sample data to
    DIR/data. An MNIST or ImageNet script comes with a script that predicts from its checkpoints.
    A notebook is copied to DIR/notebooks. With --slurm, a batch script is copied too. Nothing is
    overwritten.
    """
    script = catalog.find_example(args.name)
    path = scaffold.copy_skeleton(script, args.folder, args.slurm)
    flags = "--no-cuda"
    if path.stem.endswith("_imagenet"):
        flags += " --synthetic --epochs 1 --batch-size 4"
    if path.stem.endswith("_adasum"):
        flags += " --mpi"
    beside = sorted(
        {place.parts[0] for place in scaffold.files_of(script)} - {path.name, "notebooks"}
    )
    company = f" (with {', '.join(beside)})" if beside else ""
    print(f"Copied {path}{company}. Edit it, and run it with:")
    words = f"{shlex.quote(str(path.absolute()))} {flags}"
    print(f"  {program_name()} run {words}")
    if not isinstance(script, catalog.Notebook):
        print("After each edit, check that its distributed training is still correct:")
        print(f"  {program_name()} check {words}")
    if args.slurm:
        files = (args.folder / f"{args.slurm}.sbatch").absolute(), path.absolute()
        print(f"To submit it, set the #SBATCH lines in {files[0].name}, and then:")
        print(f"  {program_name()} exec {script.framework} -- sbatch {shlex.join(map(str, files))}")
    return 0


NEW = Command("new", new, add_flags)
