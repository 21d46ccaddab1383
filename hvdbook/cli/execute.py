"""hvdbook exec"""

from __future__ import annotations

import argparse

from hvdbook.cli.common import Command, exec_in_place
from hvdbook.cli.flags import ENVIRONMENT_HELP
from hvdbook.envs import install
from hvdbook.envs.specs import SPECS


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("framework", choices=SPECS, metavar="FRAMEWORK", help=ENVIRONMENT_HELP)


def execute(args: argparse.Namespace) -> int:
    """Run any command inside an environment.

    examples:
      hvdbook exec pytorch -- horovodrun --check-build
      hvdbook exec tensorflow -- pip install matplotlib
      hvdbook exec mxnet -- bash
    """
    if not args.passed_on:
        args.parser.error("give a COMMAND, as in: exec pytorch -- python")
    exec_in_place(args.passed_on, install.ensure(SPECS[args.framework]))


EXEC = Command("exec", execute, add_flags, "FRAMEWORK -- COMMAND...")
