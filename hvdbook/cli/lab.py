"""hvdbook lab"""

from __future__ import annotations

import argparse
import os

from hvdbook.cli.common import Command, exec_in_place, program_name
from hvdbook.cli.flags import FRAMEWORK_HELP, positive
from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS, SPECS
from hvdbook.envs.steps import say
from hvdbook.lab import jupyterlab, notebooks

USAGE = "FRAMEWORK [-np N] [--no-cuda] [JupyterLab's flags]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("framework", choices=FRAMEWORKS, metavar="FRAMEWORK", help=FRAMEWORK_HELP)
    add("-np", dest="ranks", type=positive, default=1, metavar="N", help="ranks (default: 1)")
    add("--no-cuda", action="store_true", help="hide the GPUs from the kernels")


def open_lab(args: argparse.Namespace) -> int:
    """Open the notebooks in JupyterLab.

    With -np N, every cell runs on N real ranks, and each line of output starts with its rank.
    A cell that stalls names the rank that is missing. Without -np, a notebook is one process.
    Flags other than those below go to JupyterLab.

    examples:
      hvdbook lab pytorch -np 2 --no-cuda
      hvdbook lab mxnet --no-browser --port 8890
    """
    ranks = args.ranks
    if ranks > jupyterlab.MOST_RANKS:
        args.parser.error(
            f"-np must be at most {jupyterlab.MOST_RANKS}, as each rank is a whole kernel"
        )
    install.ensure(FRAMEWORKS[args.framework])
    jupyter = install.ensure(SPECS["jupyter"])
    os.environ.update(notebooks.HIDE_GPUS if args.no_cuda else {})
    os.environ.update(jupyterlab.variables(ranks))
    flags = f"-np {ranks}" + " --no-cuda" * args.no_cuda
    os.environ["HVDBOOK_LAB_COMMAND"] = f"{program_name()} lab {{framework}} {flags}"
    if ranks == 1:
        say("Each notebook runs as one rank. To run every cell on two ranks, add -np 2.")
    exec_in_place(jupyterlab.command(args.framework, jupyter, args.passed_on), jupyter)


LAB = Command("lab", open_lab, add_flags, USAGE, passes_on=True)
