"""Finds the user's own line in a rank's stack."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Sequence

from hvdbook.files import PACKAGE

Frame = tuple[str, int, str]  # file, line and function
Stack = Sequence[Frame]  # innermost first

OF_THE_OBSERVER = tuple(str(PACKAGE / name) for name in ("check/in_env", "files.py", "wrapping.py"))
OF_A_LIBRARY = re.compile(
    r"^<|/(site|dist)-packages/|/lib(64)?/python3[\d.]*/|/__autograph_generated_"
    r"|/horovod/(torch|tensorflow|_?keras|mxnet|common)/"
)


def parse_stack(dump: str) -> Stack:
    """Parses faulthandler's output, in which non-ASCII characters are escaped."""
    frames = []
    for file, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', dump):
        escapes = r"\\(x\w{2}|u\w{4}|U\w{8})"
        file = re.sub(escapes, lambda escape: codecs.decode(escape[0], "unicode_escape"), file)
        frames.append((file, int(line), function))
    return frames


def is_the_observers(frame: Frame) -> bool:
    return frame[0].startswith(OF_THE_OBSERVER)


def is_the_users(frame: Frame) -> bool:
    return not (OF_A_LIBRARY.search(frame[0]) or is_the_observers(frame))


def shortened(path: os.PathLike | str) -> str:
    """The path relative to the working folder, if it is inside that folder."""
    return os.fspath(path).removeprefix(os.path.join(os.getcwd(), ""))


def place(stack: Stack) -> str:
    """A location such as train.py:12, or an empty string if the stack has no user code."""
    for file, line, _ in filter(is_the_users, stack):
        return f"{shortened(file)}:{line}"
    return ""


def at(stack: Stack) -> str:
    """The location as a phrase for a message, such as " at train.py:12"."""
    return f" at {place(stack)}" if place(stack) else ""
