"""Lets through only one of the progress bars that the ranks draw for the same loop."""

from __future__ import annotations

import re
from collections import Counter

# A line ends with a newline, or where tqdm wipes a finished bar.
END_OF_A_LINE = re.compile(r"(\n|\r +\r)")


class ProgressBars:
    def __init__(self) -> None:
        self.started: Counter[tuple[int, str]] = Counter()  # by rank and title
        self.drawn_by: dict[tuple[str, int], int] = {}  # for the nth bar of a title
        self.is_shown: dict[tuple[int, str], bool] = {}  # for each stream that is inside a bar

    def without_repeats(self, rank: int, stream: str, text: str) -> str:
        *parts, rest = END_OF_A_LINE.split(text.replace("\r\n", "\n"))
        kept = ""
        for line, end in [*zip(parts[::2], parts[1::2], strict=True), (rest, "")]:
            if "\r" in line and (rank, stream) not in self.is_shown:
                self.is_shown[rank, stream] = self.is_first_to_start(rank, line)
            if self.is_shown.get((rank, stream), True):
                kept += line + end
            if end:
                self.is_shown.pop((rank, stream), None)
        return kept

    def is_first_to_start(self, rank: int, line: str) -> bool:
        title = re.split(r"\d", line)[0].strip("\b\r ")
        self.started[rank, title] += 1
        return self.drawn_by.setdefault((title, self.started[rank, title]), rank) == rank
