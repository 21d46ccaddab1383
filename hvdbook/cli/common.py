"""The Command type, and helpers that several commands share."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from hvdbook.envs.environments import Environment
from hvdbook.errors import UserError


@dataclass(frozen=True)
class Command:
    name: str
    action: Callable[[argparse.Namespace], int]  # its docstring is the command's help
    add_flags: Callable[[argparse.ArgumentParser], None] | None = None
    usage: str | None = None
    passes_on: bool = False  # whether a flag that it lacks goes to a script, or is an error
    has_own_help: bool = False


def program_name() -> str:
    return "python3 -m hvdbook" if sys.argv[0].endswith("__main__.py") else "hvdbook"


def exec_in_place(command: list[str], environment: Environment) -> NoReturn:
    """Replaces this process, so the command itself gets the terminal, signals and exit status."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment.variables())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot run {command[0]!r}: {error}") from None
