"""hvdbook lab"""

from __future__ import annotations

import argparse
import os

from hvdbook.cli.common import Command, become
from hvdbook.cli.flags import FRAMEWORK_HELP
from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS, SPECS
from hvdbook.launch import lab, notebooks


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("framework", choices=FRAMEWORKS, metavar="FRAMEWORK", help=FRAMEWORK_HELP)
    add("--no-cuda", action="store_true", help="hide the GPUs from the kernels")


def open_lab(args: argparse.Namespace) -> int:
    """Open the notebooks in JupyterLab.

    Each notebook gets its framework's kernel, and is one rank there; live_ranks starts two of
    its own. Flags other than --no-cuda go to JupyterLab.

    examples:
      hvdbook lab pytorch --no-cuda
      hvdbook lab mxnet --no-browser --port 8890
    """
    install.ensure(FRAMEWORKS[args.framework])
    jupyter = install.ensure(SPECS["jupyter"])
    os.environ.update(notebooks.HIDE_GPUS if args.no_cuda else {})
    become(lab.command(args.framework, jupyter, args.passed_on), jupyter)


LAB = Command("lab", open_lab, add_flags, "FRAMEWORK [--no-cuda] [JupyterLab's flags]")
