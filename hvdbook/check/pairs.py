"""Lines up the steps that two ranks took with the same optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hvdbook.check.records import Rank, Step

SAME_RATE = 1e-6  # relative


@dataclass(frozen=True)
class Pair:
    optimizer: str
    first: Rank
    second: Rank
    steps: list[tuple[Step, Step]]  # that both have taken
    has_unequal_steps: bool

    @property
    def names(self) -> str:
        return f"ranks {self.first.number} and {self.second.number}"

    def steps_with_unequal_rates(self) -> list[tuple[Step, Step]]:
        return [(one, other) for one, other in self.steps if not same_rates(one, other)]


def same_rates(one: Step, other: Step) -> bool:
    rates = zip(one.rates, other.rates)
    return all(math.isclose(mine, theirs, rel_tol=SAME_RATE) for mine, theirs in rates)


def groups_of(ranks: list[Rank]) -> list[list[Rank]]:
    """The ranks that train together: all of them, or those of each process set."""
    found = set()
    for rank in ranks:
        for steps in rank.optimizers.values():
            members = next(iter(steps.values())).layout.members
            if members is None:
                return [ranks]
            found.add(tuple(members))
    return [[ranks[number] for number in members] for members in sorted(found)] or [ranks]


def are_each_alone(ranks: list[Rank]) -> bool:
    return len(ranks) > 1 and all(len(group) == 1 for group in groups_of(ranks))


def pairs_of(ranks: list[Rank]) -> Iterator[Pair]:
    """For each optimizer, pairs the first rank of a process set with each of its other ranks."""
    groups: dict[tuple, list[Rank]] = {}
    for rank in ranks:
        for optimizer, its_steps in rank.optimizers.items():
            members = next(iter(its_steps.values())).layout.members
            if members is None or rank.number in members:
                groups.setdefault((optimizer, tuple(members or ())), []).append(rank)
    for (optimizer, _), (first, *others) in groups.items():
        for second in others:
            mine, theirs = first.optimizers[optimizer], second.optimizers[optimizer]
            steps = [(step, theirs[turn]) for turn, step in mine.items() if turn in theirs]
            if steps:
                yield Pair(optimizer, first, second, steps, len(mine) != len(theirs))
