"""Ends a cell on the ranks that still run it, by the gentlest means that works.

Means         | Used when                                      | The ranks keep
--------------|------------------------------------------------|--------------------------------
the board     | the user interrupts                            | their variables, and stay equal
SIGINT        | no rank has come to a collective since         | their variables
a release     | ranks wait for one that has left, or the user  | their variables
              | has interrupted a stall                        |
new processes | a second interrupt has not stopped them either | nothing

Python cannot interrupt a collective. A release shuts Horovod down, which makes it raise.
"""

from __future__ import annotations

import math
import time

from hvdbook.lab.in_env.job import Job
from hvdbook.lab.in_env.transcript import Transcript, named

PATIENCE_SECONDS = 2  # for each means to work
GRACE_SECONDS = 0.5  # for the other ranks to meet the same error


class RanksLost(Exception):
    """The job has ended, or must be ended. The text says why."""


def seconds_since(moment: float) -> float:
    return time.monotonic() - moment


class Stopper:
    def __init__(self, job: Job, transcript: Transcript) -> None:
        self.job = job
        self.transcript = transcript
        self.fields = job.board.fields
        self.collectives = 0
        self.has_stalled = False
        self.has_offered_restart = False
        # When each of these last happened. Infinity stands for "not yet".
        self.interrupted_at = self.progressed_at = self.signalled_at = math.inf
        self.insisted_at = self.deserted_at = math.inf

    @property
    def was_interrupted(self) -> bool:
        return self.interrupted_at < math.inf

    def yet_to_stop(self, running: set[int]) -> set[int]:
        """The others have had their KeyboardInterrupt, and may be handling it."""
        return {rank for rank in running if self.fields.must_stop[rank]}

    def interrupt(self, running: set[int]) -> None:
        if not self.yet_to_stop(running):
            self.job.board.ask_to_stop(running)
            self.interrupted_at = time.monotonic()
            self.signalled_at = self.insisted_at = math.inf
            self.has_offered_restart = False
        elif self.has_offered_restart:
            self.insisted_at = min(self.insisted_at, time.monotonic())

    def note_a_stall(self, is_hopeless: bool) -> None:
        self.has_stalled = True
        if is_hopeless:
            self.deserted_at = -math.inf

    def follow(self, running: set[int], failed: set[int]) -> None:
        if (collectives := sum(self.fields.collectives)) != self.collectives:
            self.collectives = collectives
            self.progressed_at = time.monotonic()
            self.has_stalled = False
        if failed - running:
            self.deserted_at = min(self.deserted_at, time.monotonic())
        if seconds_since(self.deserted_at) > GRACE_SECONDS:
            self.release(running)
        if self.was_interrupted and self.has_stalled:
            self.release(running)
        if stuck := self.yet_to_stop(running):
            self.insist(stuck)

    def insist(self, stuck: set[int]) -> None:
        if self.signalled_at == math.inf:
            self.signal_unless_training(stuck)
        elif self.insisted_at < math.inf:
            self.release(stuck)
            if seconds_since(self.insisted_at) > PATIENCE_SECONDS:
                raise RanksLost(f"Two interrupts did not stop {named(stuck)}.")
        elif seconds_since(self.signalled_at) > PATIENCE_SECONDS and not self.has_offered_restart:
            self.has_offered_restart = True
            self.transcript.say(
                f"Still waiting for {named(stuck)}. "
                "A second interrupt may restart all ranks, and lose their variables."
            )

    def signal_unless_training(self, ranks: set[int]) -> None:
        waited = seconds_since(max(self.interrupted_at, self.progressed_at))
        if not self.collectives or self.has_stalled or waited > PATIENCE_SECONDS:
            self.signalled_at = time.monotonic()
            for number in ranks:
                self.job.ranks[number].interrupt()

    def release(self, busy: set[int]) -> None:
        """An idle rank does it if there is one, so that a busy one can still ask for its rank."""
        if not self.fields.is_released:
            self.fields.is_released = True
            min(self.job.ranks, key=lambda rank: rank.number in busy).release()
