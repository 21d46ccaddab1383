"""Passes a command's output on, a line at a time, with its rank before each."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import select
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, TextIO

PIPE_BYTES = 2**20  # one read of this size empties a pipe
POLL_MILLISECONDS = 100
END_OF_A_LINE = re.compile(r"(?<=[\r\n])")  # a progress bar ends its lines with \r


class Tagger(NamedTuple):
    stream: str
    rank: int | None
    with_time: bool

    def tagged(self, line: str) -> str:
        if self.rank is None:
            return line
        now = time.asctime() if self.with_time else ""
        return f"{now}[{self.rank}]<{self.stream}>:{line}"


class Forwarder(threading.Thread):
    """It reads on whatever happens to the target, or the command would block on a full pipe."""

    def __init__(
        self,
        source: IO[bytes],
        target: TextIO,
        tagger: Tagger,
        on_failure: Callable[[OSError], None],
    ) -> None:
        super().__init__(daemon=True)
        self.source = source
        self.target = target
        self.tagger = tagger
        self.on_failure = on_failure
        self.is_finishing = False

    def chunks(self) -> Iterator[bytes]:
        poller = select.poll()
        poller.register(self.source, select.POLLIN)
        is_last = False
        while not is_last:
            is_last = self.is_finishing
            if poller.poll(POLL_MILLISECONDS):
                chunk = os.read(self.source.fileno(), PIPE_BYTES)
                if not chunk:
                    return
                yield chunk

    def run(self) -> None:
        unfinished = ""
        with self.source:
            for text in codecs.iterdecode(self.chunks(), "utf-8", errors="replace"):
                *lines, unfinished = END_OF_A_LINE.split(unfinished + text)
                for line in lines:
                    self.write(line)
        if unfinished:
            self.write(unfinished)

    def write(self, line: str) -> None:
        encoding = getattr(self.target, "encoding", None) or "utf-8"
        text = self.tagger.tagged(line).encode(encoding, errors="replace").decode(encoding)
        try:
            self.target.write(text)
            self.target.flush()
        except OSError as error:
            self.discard_the_rest()
            self.on_failure(error)

    def discard_the_rest(self) -> None:
        """The launcher's own messages go to the same place, and must not raise."""
        with contextlib.suppress(AttributeError, OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.target.fileno())

    def finish(self) -> None:
        """Passes on what has been written so far, and waits for no more."""
        self.is_finishing = True
        self.join()
