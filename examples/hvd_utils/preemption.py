"""Lets all ranks stop at the same step when any of them receives SIGTERM."""

from __future__ import annotations

import signal
import threading
import time

from hvd_utils import ranks

STATUS = 128 + signal.SIGTERM  # not 0, or a scheduler would take the job for finished
SECONDS_BETWEEN_VOTES = 0.2  # Open MPI kills its ranks about a second after the signal


class StopVote:
    """The handler only notes the signal, because it can arrive in the middle of a step."""

    def __init__(self) -> None:
        self.signalled = False
        self.interval = 1  # steps between votes, so that fast steps do not each pay for one
        self.steps = 0
        self.last_vote = time.perf_counter()
        self.previous_handler = signal.getsignal(signal.SIGTERM)
        self.can_listen = threading.current_thread() is threading.main_thread()
        if self.can_listen:
            signal.signal(signal.SIGTERM, self.note_signal)

    def note_signal(self, *_: object) -> None:
        self.signalled = True

    def after_step(self) -> bool:
        """Whether to stop. All ranks call this after each step, and all get the same answer."""
        self.steps += 1
        return self.steps >= self.interval and self.now()

    def now(self) -> bool:
        seconds = time.perf_counter() - self.last_vote
        fitting = int(self.steps * SECONDS_BETWEEN_VOTES / seconds)
        signals, proposals = zip(*ranks.gather((self.signalled, fitting), "stop"))
        self.interval = max(min(*proposals, 2 * self.interval), 1)
        self.steps = 0
        self.last_vote = time.perf_counter()
        return any(signals)

    def close(self) -> None:
        if self.can_listen:
            signal.signal(signal.SIGTERM, self.previous_handler or signal.SIG_DFL)
