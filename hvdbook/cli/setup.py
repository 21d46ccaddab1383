"""hvdbook setup"""

from __future__ import annotations

import argparse

from hvdbook.cli.common import Command
from hvdbook.cli.flags import ENVIRONMENT_HELP
from hvdbook.envs import cuda, install
from hvdbook.envs.specs import SPECS


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("frameworks", nargs="+", choices=SPECS, metavar="FRAMEWORK", help=ENVIRONMENT_HELP)
    add("--force", action="store_true", help="download and compile it anew, even if it is ready")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--gpu", action="store_true", help="build with CUDA and NCCL, and use that from now on")
    either("--cpu", action="store_true", help="go back to the build for the CPU")


def set_up(args: argparse.Namespace) -> int:
    """Make environments, each with its own build of Horovod.

    `run` and `exec` do this on first use. It takes some minutes a framework, and needs a C++
    compiler and make, but no root. Horovod gets Gloo, and MPI too where one is installed.

    --gpu builds with CUDA and NCCL, for which it needs a CUDA toolkit but no GPU. From then on
    all commands use that build, until `setup FRAMEWORK --cpu`.

    variables:
      HVDBOOK_HOME           where environments and logs go (default: ~/.cache/hvdbook)
      HVDBOOK_PYTHON         the Python to build on (default: the first suitable one)
      HOROVOD_WITHOUT_MPI=1  leave out MPI even if it is installed
    """
    for name in args.frameworks:
        if args.gpu:
            cuda.recipe_for(name)  # refuse any of them before building the first
    for name in args.frameworks:
        if args.gpu or args.cpu:
            environment = install.choose(name, args.gpu, args.force)
        else:
            environment = install.ensure(SPECS[name], args.force)
        print(f"{name} is ready: {environment.path}", flush=True)
    return 0


SETUP = Command("setup", set_up, add_flags)
