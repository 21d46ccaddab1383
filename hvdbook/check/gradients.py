"""Compares two gradients of one model, by their sketches: in size, in direction, and by tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

Sketches = dict[str, tuple[float, ...]]  # by the tensor's key. Sums and angles carry over to them

# Rounding gives about 1e-6, and gradients that are sent in half precision up to 3e-3.
OF_ALL = 5e-3
OF_ONE_TENSOR = 5e-2
NEGLIGIBLE = 1e-4  # of the whole gradient. A bias before a normalisation holds only rounding


class Gap(NamedTuple):
    factor: float  # the first gradient's size, over the second's
    angle: float  # the distance between the two, once each has the size 1

    def is_a_factor(self, factor: float, tolerance: float = OF_ALL) -> bool:
        return self.angle <= tolerance and math.isclose(self.factor, factor, rel_tol=tolerance)


def flat(sketches: Sketches) -> list[float]:
    return [number for key in sorted(sketches) for number in sketches[key]]


def size_of(sketches: Sketches) -> float:
    return math.hypot(*flat(sketches))


def mean_of(gradients: list[Sketches]) -> Sketches:
    return {
        key: tuple(sum(each) / len(each) for each in zip(*(one[key] for one in gradients)))
        for key in gradients[0]
    }


def gap_between(mine: Sketches, theirs: Sketches) -> Gap:
    sizes = size_of(mine), size_of(theirs)
    if not all(sizes):
        return Gap(1, 0) if not any(sizes) else Gap(math.inf if sizes[0] else 0, 1)
    directions = [[each / size for each in flat(one)] for one, size in zip((mine, theirs), sizes)]
    return Gap(sizes[0] / sizes[1], math.dist(*directions))


def gaps_by_tensor(mine: Sketches, theirs: Sketches) -> dict[str, Gap]:
    gaps = {}
    floors = NEGLIGIBLE * size_of(mine), NEGLIGIBLE * size_of(theirs)
    for key in mine:
        if math.hypot(*mine[key]) > floors[0] or math.hypot(*theirs[key]) > floors[1]:
            gaps[key] = gap_between({key: mine[key]}, {key: theirs[key]})
    return gaps


def differ_by(factor: float, mine: Sketches, theirs: Sketches) -> bool:
    """Whether the first is this multiple of the second, as a whole and in each tensor."""
    gaps = gaps_by_tensor(mine, theirs).values()
    in_each = all(gap.is_a_factor(factor, OF_ONE_TENSOR) for gap in gaps)
    return in_each and gap_between(mine, theirs).is_a_factor(factor)


def agree(mine: Sketches, theirs: Sketches) -> bool:
    return differ_by(1, mine, theirs)
