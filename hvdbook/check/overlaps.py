"""Measures how far two streams hold the same samples.

Real data sets hold duplicates, and some scripts draw with replacement. So one sample in two streams
proves little. There must be far more shared samples than samples that a single stream has twice.
"""

from __future__ import annotations

from collections import Counter

from hvdbook.check.input_streams import NEARLY_ALL, Batch, InputStream

# With random draws, as many samples appear twice on one of two ranks as appear once on both.
BEYOND_CHANCE_FACTOR = 3
BEYOND_CHANCE_COUNT = 20
IN_LOCKSTEP = 0.3  # a fraction of a batch. Half of a discriminator's batch may be generated


def overlap(one: Batch, other: Batch) -> float:
    return len(set(one) & set(other)) / len(set(one))


def steps_in_lockstep(first: InputStream, second: InputStream) -> int:
    """Counts the steps in which both ranks' batches overlap more than consecutive batches do."""
    count = 0
    earlier = None
    for one, other in zip(first.batches, second.batches):
        by_chance = overlap(one, earlier) if earlier else 0
        count += one == other or overlap(one, other) > IN_LOCKSTEP + by_chance
        earlier = other
    return count


def are_in_lockstep(first: InputStream, second: InputStream) -> bool:
    steps = min(len(first.batches), len(second.batches))
    return steps_in_lockstep(first, second) >= NEARLY_ALL * steps


def shared_samples(first: InputStream, second: InputStream, steps: int | None) -> tuple[int, bool]:
    """How many samples both train on within these steps, and whether that is beyond chance."""
    counts: tuple[Counter, Counter] = Counter(), Counter()
    on_both = 0
    twice_on_one = 0
    is_beyond_chance = False
    for batches in zip(first.batches[:steps], second.batches[:steps]):
        for batch, own, others in zip(batches, counts, reversed(counts)):
            for sample in batch:
                own[sample] += 1
                on_both += own[sample] == 1 and sample in others
                twice_on_one += own[sample] == 2
        is_beyond_chance |= on_both >= BEYOND_CHANCE_FACTOR * twice_on_one + BEYOND_CHANCE_COUNT
    return on_both, is_beyond_chance
