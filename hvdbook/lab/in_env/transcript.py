"""Merges the outputs of all ranks into the one output area of a cell."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from hvdbook.lab.in_env.progress_bars import ProgressBars

Content = dict[str, Any]

ANSI_COLOURS = (34, 35, 32, 36)
# A progress bar starts its line again with a carriage return.
PIECE_OF_A_LINE = re.compile(r"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


def label(rank: int) -> str:
    return f"\x1b[{ANSI_COLOURS[rank % len(ANSI_COLOURS)]}m[{rank}]\x1b[0m "


def named(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def source_of(output: tuple[int, str, Content]) -> tuple[int, str | None]:
    """The rank, and the name of the stream if the output is text."""
    rank, kind, content = output
    return rank, content["name"] if kind == "stream" else None


class Transcript:
    """Labels every line with its rank. A figure or an error that ranks share is shown once."""

    def __init__(self, publish: Callable[[str, Content], None]) -> None:
        self.publish = publish
        self.waiting: list[tuple[int, str, Content]] = []
        self.bars = ProgressBars()
        self.first_shown_by: dict[str, int] = {}
        self.open_line: tuple[int, str] | None = None  # the rank and stream of an unfinished line
        self.needs_label = True
        self.is_progress_bar = False  # whether the unfinished line is one

    def add(self, rank: int, kind: str, content: Content) -> None:
        self.waiting.append((rank, kind, content))

    def flush(self) -> None:
        """Shows what has been added, one rank after another.

        Text goes in few messages, because Jupyter drops those over its limit for a second.
        """
        self.waiting.sort(key=lambda output: output[0])
        for (rank, stream), outputs in itertools.groupby(self.waiting, source_of):
            if stream is None:
                for output in outputs:
                    self.show(*output)
                continue
            text = "".join(content["text"] for _, _, content in outputs)
            if text := self.bars.without_repeats(rank, stream, text):
                self.write(rank, text, stream)
        self.waiting.clear()

    def say(self, text: str) -> None:
        """Shows a message of the relay's own."""
        self.flush()
        self.end_the_open_line()
        self.publish("stream", {"name": "stderr", "text": f"{text}\n"})

    def show(self, rank: int, kind: str, content: Content) -> None:
        if kind == "error":
            if self.introduce(rank, "error", [content["ename"], content["evalue"]]):
                self.publish(kind, content)
        elif kind in ("display_data", "execute_result"):
            self.display(rank, content)
        elif kind == "update_display_data":
            self.publish(kind, content)
        elif kind == "clear_output" and rank == 0:  # or each rank would wipe the others' output
            self.publish(kind, content)
            self.first_shown_by.clear()
            self.open_line = None
            self.needs_label = True

    def display(self, rank: int, content: Content) -> None:
        data = content["data"]
        transient = content.get("transient", {})  # holds the id of a display that can be updated
        if set(data) == {"text/plain"} and not transient:
            self.write_line(rank, data["text/plain"])
        elif self.introduce(rank, "output", [data, transient]):
            shown = {"data": data, "metadata": content["metadata"], "transient": transient}
            self.publish("display_data", shown)

    def introduce(self, rank: int, noun: str, identity: object) -> bool:
        """Writes the line above an output. Returns False if another rank has shown that output."""
        first = self.first_shown_by.setdefault(repr(identity), rank)
        if first == rank:
            self.write_line(rank, f"{noun}:")
        else:
            self.write_line(rank, f"the same {noun} as on rank {first}")
        return first == rank

    def write_line(self, rank: int, text: str) -> None:
        self.end_the_open_line()
        self.write(rank, f"{text}\n", "stdout")

    def write(self, rank: int, text: str, stream: str) -> None:
        # The ranks' different bars share one line. Otherwise each update would start a new one.
        redraws_a_bar = self.is_progress_bar and text.startswith("\r")
        if self.open_line != (rank, stream) and not redraws_a_bar:
            self.end_the_open_line()
        labelled = ""
        for piece in PIECE_OF_A_LINE.findall(text):
            if self.needs_label and piece != "\r":
                labelled += label(rank)
            labelled += piece
            self.needs_label = piece.endswith(("\r", "\n"))
            self.open_line = None if piece.endswith("\n") else (rank, stream)
        self.is_progress_bar = "\r" in text.rpartition("\n")[2]
        self.publish("stream", {"name": stream, "text": labelled})

    def end_the_open_line(self) -> None:
        if self.open_line:
            _, stream = self.open_line
            self.publish("stream", {"name": stream, "text": "\n"})
        self.open_line = None
        self.needs_label = True
