"""Finds the optimizers that are local on purpose, as in Reptile's and MAML's inner loops.

Such an optimizer trains a copy, which is reset again and again to a model that the ranks share.
"""

from __future__ import annotations

import itertools
import re

from hvdbook.check.pairs import Pair
from hvdbook.check.records import DIGEST, Rank, Step

EXPLANATION = (
    "Each rank trains a copy of the shared model by itself, and keeps resetting the copy. The "
    "check treats this as an inner loop, whose steps are meant to differ."
)


def trained_before(step: Step) -> bytes:
    return step.before[: len(step.after)]


def starts_as_a_copy(step: Step) -> bool:
    """Whether each trained tensor equals one that this optimizer does not train."""
    digests = list(DIGEST.iter_unpack(step.before))
    trained = len(step.after) // DIGEST.size
    return set(digests[:trained]) <= set(digests[trained:])


def resets_of(pair: Pair) -> set[bytes]:
    """The shared weights from which the ranks have gone their own ways."""
    return {
        trained_before(one)
        for one, other in pair.steps
        if trained_before(one) == trained_before(other)
        and one.gradients != other.gradients
        and one.after != other.after
        and starts_as_a_copy(one)
    }


def among(pairs: list[Pair]) -> set[str]:
    """One reset alone is just a start, with an EMA or a teacher beside the model."""
    resets = [(pair.optimizer, weights) for pair in pairs for weights in resets_of(pair)]
    has_several = len({weights for _, weights in resets}) > 1
    return {optimizer for optimizer, _ in resets} if has_several else set()


def join_the_copies(rank: Rank) -> None:
    """Makes one stream of what all copies of a model were given, with each batch in it once."""
    for name in list(rank.batches):
        family = re.sub(r"-\d+/", "/", name)  # without the copy's number
        if family != name:
            rank.sources.setdefault(family, rank.sources.pop(name))
            rank.batches.setdefault(family, []).extend(rank.batches.pop(name))
    for name, batches in rank.batches.items():
        rank.batches[name] = [batch for batch, _ in itertools.groupby(batches)]
