"""Separates a command's own arguments from those that it passes on."""

from __future__ import annotations

from collections.abc import Sequence

from hvdbook.cli.check import CHECK_FLAGS
from hvdbook.cli.lab import LAB_FLAGS
from hvdbook.cli.run import RUN_FLAGS
from hvdbook.cli.scale import SCALE_FLAGS

# Any other argument belongs to the script.
OWN_FLAGS = {"run": RUN_FLAGS, "check": CHECK_FLAGS, "scale": SCALE_FLAGS, "lab": LAB_FLAGS}


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns our arguments and those to pass on. argparse would alter the latter."""
    ours, rest = list(words[:1]), list(words[1:])
    if ours == ["exec"]:
        return ours + rest[:1], rest[2:] if rest[1:2] == ["--"] else rest[1:]
    if not (own := OWN_FLAGS.get("".join(ours))):
        return ours + rest, []
    passed_on: list[str] = []
    named = False
    while rest and (word := rest.pop(0)) != "--":
        flag, equals, _ = word.partition("=")
        if flag in own:
            ours += [word, rest.pop(0)] if own[flag] and rest and not equals else [word]
        elif not named and not word.startswith("-"):
            ours.insert(1, word)
            named = True
        else:
            passed_on.append(word)
    return ours, passed_on + rest
