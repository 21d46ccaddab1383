"""Notes each stretch in which a rank calls a model without training it."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hvdbook.check.in_env.observer.recorder import Recorder, Samples

MOST_STRETCHES = 30
MOST_BYTES = 16_000  # of one stretch's digests


class Validation:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.stretches = 0
        self.digests: dict[int, bytes] = {}  # by the width of a sample
        self.facts: dict = {}
        self.in_each_step: set[tuple] = set()  # calls of a teacher, say. Two of each are reported
        self.is_combined = False  # whether a reduction or a gather has followed

    @property
    def wants_more(self) -> bool:
        has_room = sum(map(len, self.digests.values())) < MOST_BYTES
        return self.recorder.number > 0 and self.stretches < MOST_STRETCHES and has_room

    def add(self, inputs: dict[int, Samples], callers: Sequence, origin: str = "") -> None:
        """The origin is "loader", "shard" for a loader that is known to be sharded, or empty."""
        if not self.wants_more or tuple(callers) in self.in_each_step:
            return
        if not self.digests:
            if (self.facts.get("step"), self.facts.get("stack")) == (
                self.recorder.number - 1,
                callers,
            ):
                self.in_each_step.add(tuple(callers))
            self.facts = {"step": self.recorder.number, "origin": origin, "stack": callers}
            self.is_combined = False
        for digests, width in inputs.values():
            self.digests[width] = self.digests.get(width, b"") + digests

    def end(self) -> None:
        for width, digests in self.digests.items():
            self.recorder.emit(
                "validation",
                width=width,
                samples=base64.b64encode(digests).decode(),
                is_combined=self.is_combined,
                **self.facts,
            )
        self.stretches += bool(self.digests)
        self.digests = {}
