"""Lets through only one of the progress bars that the ranks draw for the same loop."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

# A line ends with a newline, or where tqdm wipes a finished bar.
END_OF_A_LINE = re.compile(r"(\n|\r +\r)")


def title_of(line: str) -> str:
    return re.split(r"\d", line)[0].strip("\b\r ")


class Bar(NamedTuple):
    title: str
    is_shown: bool


class ProgressBars:
    def __init__(self) -> None:
        self.started: Counter[tuple[int, str]] = Counter()  # by rank and title
        self.drawn_by: dict[tuple[str, int], int] = {}  # for the nth bar of a title
        self.open: dict[tuple[int, str], Bar] = {}  # by rank and stream

    def without_repeats(self, rank: int, stream: str, text: str) -> str:
        *parts, rest = END_OF_A_LINE.split(text.replace("\r\n", "\n"))
        kept = ""
        for line, end in [*zip(parts[::2], parts[1::2], strict=True), (rest, "")]:
            if "\r" in line and (rank, stream) not in self.open:
                self.open[rank, stream] = self.start(rank, title_of(line))
            bar = self.open.get((rank, stream))
            last = line.rpartition("\r")[2]
            if not bar or bar.is_shown:
                kept += line + end
            elif end == "\n" and last.strip() and title_of(last) != bar.title:
                kept += last + end  # other text, printed over the bar
            if end:
                self.open.pop((rank, stream), None)
        return kept

    def start(self, rank: int, title: str) -> Bar:
        self.started[rank, title] += 1
        first = self.drawn_by.setdefault((title, self.started[rank, title]), rank)
        return Bar(title, is_shown=first == rank)
