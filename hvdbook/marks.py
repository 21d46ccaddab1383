"""Finds the statements that a script marks for tools, so that no tool depends on its wording.

A comment `# mark: NAME` names a statement, including its indented body. The comment goes at the
end of one of the statement's own lines, or alone on a line before it. Commas separate names.

This reads tokens instead of the syntax tree, because the script may be for a newer Python.
"""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MARK = re.compile(r"#\s*mark:\s*([\w-]+(?:,\s*[\w-]+)*)\s*$")
LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass(frozen=True)
class Line:
    """A logical line, which goes on for as long as a bracket is open."""

    tokens: list[tokenize.TokenInfo]
    comments: list[str]  # in it, and between it and the line before

    @property
    def first(self) -> int:
        return self.tokens[0].start[0]

    @property
    def last(self) -> int:
        return self.tokens[-1].end[0]

    @property
    def indent(self) -> int:
        return self.tokens[0].start[1]


def read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace")


def logical_lines(source: str) -> Iterator[Line]:
    """Stops where the text is no longer valid Python. Running the script will report the error."""
    tokens: list[tokenize.TokenInfo] = []
    comments: list[str] = []
    try:
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                comments.append(token.string)
            elif token.type == tokenize.NEWLINE:
                if tokens:
                    yield Line(tokens, comments)
                tokens, comments = [], []
            elif token.type not in LAYOUT:
                tokens.append(token)
    except (tokenize.TokenError, SyntaxError):
        return


def extent(lines: list[Line], start: int) -> range:
    """The line numbers of the statement that begins with lines[start]."""
    head = end = lines[start]
    for line in lines[start + 1 :]:
        decorated = end.tokens[0].string == "@" and end.indent == head.indent
        if line.indent <= head.indent and not decorated:
            break
        end = line
    return range(head.first, end.last + 1)


def find(source: str) -> dict[str, list[range]]:
    """For each name, the line numbers of each statement that has it."""
    lines = list(logical_lines(source))
    found: dict[str, list[range]] = {}
    for index, line in enumerate(lines):
        for mark in filter(None, map(MARK.search, line.comments)):
            for name in mark[1].split(","):
                found.setdefault(name.strip(), []).append(extent(lines, index))
    return found
