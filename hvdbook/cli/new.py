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
    add("folder", type=Path, metavar="DIR", help="made if it is missing")
    add("--slurm", nargs="?", const="cpu", choices=["cpu", "gpu"], help="with a batch script (cpu)")


def new(args: argparse.Namespace) -> int:
    """Copy a skeleton to start your own training from.

    A script goes to DIR, a notebook to DIR/notebooks, and the digit sample, if it is needed, to
    DIR/data. With --slurm, a batch script goes beside it. Nothing is overwritten.
    """
    script = catalog.find_example(args.name)
    path = scaffold.copy_skeleton(script, args.folder, args.slurm)
    flags = "--no-cuda" + " --synthetic --epochs 1 --batch-size 4" * path.stem.endswith("_imagenet")
    print(f"Copied {path}{' and the digit sample' * script.uses_sample}. Edit it, and run it with:")
    print(f"  {program_name()} run {shlex.quote(str(path.absolute()))} {flags}")
    if args.slurm:
        files = (args.folder / f"{args.slurm}.sbatch").absolute(), path.absolute()
        print(f"To submit it, set the #SBATCH lines in {files[0].name}, and then:")
        print(f"  {program_name()} exec {script.framework} -- sbatch {shlex.join(map(str, files))}")
    return 0


NEW = Command("new", new, add_flags)
