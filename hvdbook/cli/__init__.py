"""The command line. Each command is a module here, with its flags and its action."""

from __future__ import annotations

import argparse
import inspect
import io
import os
import signal
import sys

from hvdbook import __version__
from hvdbook.cli.check import CHECK
from hvdbook.cli.common import Command, program_name
from hvdbook.cli.data import DATA
from hvdbook.cli.doctor import DOCTOR
from hvdbook.cli.envs import ENVS
from hvdbook.cli.execute import EXEC
from hvdbook.cli.lab import LAB
from hvdbook.cli.listing import LIST
from hvdbook.cli.new import NEW
from hvdbook.cli.passthrough import split
from hvdbook.cli.plot import PLOT
from hvdbook.cli.predict import PREDICT
from hvdbook.cli.run import RUN
from hvdbook.cli.scale import SCALE
from hvdbook.cli.setup import SETUP
from hvdbook.errors import Interrupted, UserError
from hvdbook.processes import raise_on_signals

COMMANDS: list[Command] = [
    LIST,
    SETUP,
    ENVS,
    RUN,
    CHECK,
    SCALE,
    PREDICT,
    PLOT,
    DOCTOR,
    EXEC,
    LAB,
    NEW,
    DATA,
]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program_name(),
        description="The Horovod Cookbook: distributed training scripts to run and to copy.",
        epilog=f"Start with: {program_name()} run pytorch_mnist --no-cuda",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hvdbook {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        description = inspect.getdoc(command.action) or ""
        subparser = subparsers.add_parser(
            command.name,
            usage=command.usage and f"%(prog)s {command.usage}",
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=not command.has_own_help,
        )
        subparser.set_defaults(action=command.action, parser=subparser)
        if command.add_flags:
            command.add_flags(subparser)
    return parser


def give_up_on_stdout() -> None:
    """Discards unwritable output. Python would otherwise retry at exit, and print another error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Reports quote the user's text, which the terminal's encoding may not support.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    ours, passed_on = split(sys.argv[1:], COMMANDS)
    args = parser.parse_args(ours or ["--help"], argparse.Namespace(passed_on=passed_on))
    raise_on_signals()
    try:
        status = int(args.action(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `hvdbook list | head`
        give_up_on_stdout()
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        give_up_on_stdout()
        print(f"hvdbook: {error}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        print(f"\nhvdbook: stopped by {signal.Signals(stop.signum).name}", file=sys.stderr)
        # End by the signal itself, so that a shell loop around this command ends too.
        signal.signal(stop.signum, signal.SIG_DFL)
        signal.raise_signal(stop.signum)
        return 128 + stop.signum
