"""Finds the training samples among all the inputs that a script has passed to its models."""

from __future__ import annotations

from array import array
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from hvdbook.check.records import Rank

NEARLY_ALL = 0.9
FEWEST_BATCHES = 4  # with fewer batches, a sample may appear in all of them by chance
# How the sources begin that are not model inputs:
LOADER = "loader/"  # a loader's samples, identified by their paths, stored values or indices
WORKER = "worker/"  # what one of a loader's workers has read
LOSS = "loss"  # the gradient of a model's output, in the first step

Batch = array  # of integers, one for each sample


@dataclass
class InputStream:
    """What one rank has given to one input of a model."""

    rank: int
    batches: list[Batch]
    is_constant: bool = False  # such as a mask, a list of prompts, or a one-batch data set

    @cached_property
    def samples(self) -> list[int]:
        return [sample for batch in self.batches for sample in batch]

    @cached_property
    def distinct(self) -> set[int]:
        return set(self.samples)

    @property
    def is_varied(self) -> bool:
        """Whether the values identify samples. A categorical input, for example, does not."""
        opening = self.samples[: max(len(self.batches[0]), 32)]
        return len(set(opening)) > 0.8 * len(opening) and not self.is_constant


def stream_of(rank: Rank, source: str) -> InputStream:
    """Leaves out values that are in nearly every batch, such as padding or fixed extra points."""
    batches = [array("q", batch) for batch in rank.batches[source]]
    if len(batches) < FEWEST_BATCHES:
        return InputStream(rank.number, batches, is_constant=batches[0] == batches[-1])
    counts = Counter(sample for batch in batches for sample in set(batch))
    fixed = {sample for sample, count in counts.items() if count > NEARLY_ALL * len(batches)}
    changing = [array("q", [each for each in batch if each not in fixed]) for batch in batches]
    changing = [batch for batch in changing if batch]
    if len(changing) < len(batches) / 2:
        return InputStream(rank.number, batches, is_constant=True)
    return InputStream(rank.number, changing)


def streams_of(ranks: list[Rank], source: str) -> list[InputStream]:
    return [stream_of(rank, source) for rank in ranks if source in rank.batches]


def is_a_models_input(source: str) -> bool:
    return source != LOSS and not source.startswith((LOADER, WORKER))


def choose_source(ranks: list[Rank]) -> str | None:
    """Picks the input most like a data set. A generator's noise never repeats, and is narrow."""
    widths = {name: source.width for rank in ranks for name, source in rank.sources.items()}
    merits: dict[str, tuple] = {}
    for source in filter(is_a_models_input, widths):
        streams = streams_of(ranks, source)
        if len(streams) < 2 or len(set().union(*(stream.distinct for stream in streams))) < 2:
            continue
        first, second, *_ = streams
        is_data = not first.is_constant or first.distinct != second.distinct
        comes_again = len(first.distinct) < NEARLY_ALL * len(first.samples)
        merits[source] = is_data, first.is_varied, comes_again, widths[source], source
    return max(merits, key=merits.__getitem__, default=None)
