"""Tells a command's own words from those that it passes on."""

from __future__ import annotations

from collections.abc import Sequence

from hvdbook.cli.run import RUN_FLAGS
from hvdbook.cli.scale import SCALE_FLAGS

OWN_FLAGS = {"run": RUN_FLAGS, "scale": SCALE_FLAGS}  # any other word is the script's


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words and those to pass on. argparse must not see the latter: it would reshape them."""
    ours, rest = list(words[:1]), list(words[1:])
    if ours == ["exec"]:
        return ours + rest[:1], rest[2:] if rest[1:2] == ["--"] else rest[1:]
    if ours == ["lab"]:
        flags = [word for word in rest if word in ("--no-cuda", "-h", "--help")]
        rest = [word for word in rest if word not in flags]
        return ours + flags + rest[:1], rest[1:]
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
