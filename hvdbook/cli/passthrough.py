"""Separates a command's own arguments from those that it passes on."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from hvdbook.cli.common import Command


def own_flags(command: Command) -> dict[str, bool]:
    """For each of the command's flags, whether it takes a value."""
    parser = argparse.ArgumentParser(add_help=not command.has_own_help)
    if command.add_flags:
        command.add_flags(parser)
    # argparse has no public way to list a parser's flags.
    return {flag: action.nargs != 0 for flag, action in parser._option_string_actions.items()}


def split(words: Sequence[str], commands: Sequence[Command]) -> tuple[list[str], list[str]]:
    """Returns our arguments and those to pass on. argparse would alter the latter."""
    ours, rest = list(words[:1]), list(words[1:])
    if ours == ["exec"]:
        return ours + rest[:1], rest[2:] if rest[1:2] == ["--"] else rest[1:]
    command = next((command for command in commands if ours == [command.name]), None)
    if command is None or not command.passes_on:
        return ours + rest, []
    takes_value = own_flags(command)
    passed_on: list[str] = []
    named = False
    while rest and (word := rest.pop(0)) != "--":
        flag, equals, _ = word.partition("=")
        if flag in takes_value:
            ours += [word, rest.pop(0)] if takes_value[flag] and rest and not equals else [word]
        elif not named and not word.startswith("-"):
            ours.insert(1, word)
            named = True
        else:
            passed_on.append(word)
    return ours, passed_on + rest
