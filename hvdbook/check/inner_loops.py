"""Finds the optimizers that are local on purpose, as in Reptile's and MAML's inner loops.

Such an optimizer trains a copy, which is reset again and again to a model that the ranks share. Or
it is made for one outer step, with tensors of its own, such as an adversarial perturbation.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter

from hvdbook.check.pairs import Pair
from hvdbook.check.records import DIGEST, Rank, Step

EXPLANATION = (
    "Each rank optimises some tensors by itself, and keeps starting them afresh. The check treats "
    "this as an inner loop, whose steps are meant to differ."
)
FEWEST_SHORT_LIVES = 3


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


def with_resets(pairs: list[Pair]) -> set[str]:
    """One reset alone is just a start, with an EMA or a teacher beside the model."""
    resets = [(pair.optimizer, weights) for pair in pairs for weights in resets_of(pair)]
    has_several = len({weights for _, weights in resets}) > 1
    return {optimizer for optimizer, _ in resets} if has_several else set()


def lifetime(pair: Pair) -> int:
    return pair.steps[-1][0].number - pair.steps[0][0].number


def short_lived(pairs: list[Pair]) -> set[str]:
    """The optimizers that, with their tensors, last no longer than one step of another."""
    outer = max(pairs, key=lifetime)
    one_step = math.ceil(lifetime(outer) / max(len(outer.steps) - 1, 1))
    trained = {
        pair.optimizer: {each.key for each in pair.steps[0][0].layout.tensors if each.is_trained}
        for pair in pairs
    }
    trainers = Counter(key for keys in trained.values() for key in keys)
    found = {
        pair.optimizer
        for pair in pairs
        if lifetime(pair) <= one_step < lifetime(outer)
        and all(trainers[key] == 1 for key in trained[pair.optimizer])
    }
    return found if len(found) >= FEWEST_SHORT_LIVES else set()


def among(pairs: list[Pair]) -> set[str]:
    pairs = [pair for pair in pairs if pair.steps]
    return with_resets(pairs) | short_lived(pairs) if pairs else set()


def join_the_copies(rank: Rank) -> None:
    """Makes one stream of what all copies of a model were given, with each batch in it once."""
    for name in list(rank.batches):
        family = re.sub(r"-\d+/", "/", name)  # without the copy's number
        if family != name:
            rank.sources.setdefault(family, rank.sources.pop(name))
            rank.batches.setdefault(family, []).extend(rank.batches.pop(name))
    for name, batches in rank.batches.items():
        rank.batches[name] = [batch for batch, _ in itertools.groupby(batches)]
