"""Judges the ranks' gradients against those of one process: differs-from-one-process."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from hvdbook.check import fixes, gradients
from hvdbook.check.gradients import OF_ONE_TENSOR, Sketches, agree, differ_by, gap_between
from hvdbook.check.input_streams import is_a_models_input
from hvdbook.check.places import at
from hvdbook.check.records import Gradient
from hvdbook.check.verdict import Verdict
from hvdbook.check.weights import percent
from hvdbook.findings import listed

NAME = "differs-from-one-process"
POWERS = (1, -1, 2, -2)  # of the number of ranks, by which a script may be off
SAME_RATE = 1e-4  # tight, so that a warm-up has left it by the second step
PROPORTIONAL = ("SGD", "NAG")  # Adam and its like undo a constant factor


class Outcome(NamedTuple):
    level: str  # of a finding. It is empty for a pass
    text: str
    fix: str = ""


@dataclass
class Evidence:
    """The gradients of one optimizer, all at the same weights."""

    ranks: int
    is_constant: bool  # whether the global batch stays the same as ranks are added
    draws_for_a_batch: bool = False  # random numbers that the check has seeded, but not fixed
    recorded: dict[int, Gradient] = field(default_factory=dict)  # the ranks', by window
    joined: dict[int, Gradient] = field(default_factory=dict)  # one process's, on all their batches
    in_turn: dict[int, Gradient] = field(default_factory=dict)  # and on each rank's first batch
    is_repeatable: bool = True

    def add(self, window: int, whose: list[int], recorded: Gradient, replayed: Gradient) -> None:
        self.recorded[window] = recorded
        known, key = (self.joined, window) if len(whose) > 1 else (self.in_turn, whose[0])
        self.is_repeatable &= agree(known.setdefault(key, replayed).sketches, replayed.sketches)

    @property
    def mean_of_the_turns(self) -> Sketches | None:
        if len(self.in_turn) < self.ranks:
            return None
        return gradients.mean_of([each.sketches for each in self.in_turn.values()])

    @property
    def first(self) -> Gradient:
        return self.recorded[min(self.recorded)]

    @property
    def mixes_its_samples(self) -> bool:
        """As mixup does. Padding would leave the samples of at least one rank as they are."""
        joined = self.joined.get(min(self.recorded))
        if not (joined and self.mean_of_the_turns):
            return False
        for source in filter(is_a_models_input, joined.inputs):
            whole = joined.inputs[source]
            parts = [turn.inputs.get(source, ()) for turn in self.in_turn.values()]
            has_all_rows = sum(map(len, parts)) == len(whole)
            if has_all_rows and not any(set(part) <= set(whole) for part in parts):
                return True
        return False

    @property
    def is_joined(self) -> bool:
        """Whether the joined batches set the standard, and not each rank's batch in turn."""
        # A sum that is divided by a fixed batch size is too large for a joined batch.
        outgrows_its_divisor = self.sums_over_the_batch and not self.is_constant
        draws = self.draws_for_a_batch and self.averages_the_turns
        return bool(self.joined) and not (self.mixes_its_samples or outgrows_its_divisor or draws)

    @property
    def pairs(self) -> list[tuple[Sketches, Sketches]]:
        """The ranks' gradient, and the one that it should equal."""
        if not self.is_joined and self.mean_of_the_turns:
            return [(self.first.sketches, self.mean_of_the_turns)]
        return [(self.recorded[key].sketches, each.sketches) for key, each in self.joined.items()]

    def has_the_factor(self, factor: float) -> bool:
        return bool(self.pairs) and all(differ_by(factor, *pair) for pair in self.pairs)

    @property
    def agrees(self) -> bool:
        return self.has_the_factor(1)

    @property
    def sums_over_the_batch(self) -> bool:
        mean = self.mean_of_the_turns
        joined = self.joined.get(min(self.recorded))
        return bool(mean and joined and differ_by(self.ranks, joined.sketches, mean))

    @property
    def averages_the_turns(self) -> bool:
        return bool(self.mean_of_the_turns and agree(self.first.sketches, self.mean_of_the_turns))

    def has_rates_of(self, ratio: float) -> bool:
        """Whether the ranks' learning rate is this multiple of the one process's."""
        alone = self.joined or {min(self.recorded): self.in_turn[0]}
        rates = [(self.recorded[key].rate, ratio * each.rate) for key, each in alone.items()]
        return all(math.isclose(*two, rel_tol=SAME_RATE) for two in rates)

    @property
    def level_of_a_factor(self) -> str:
        return "error" if self.first.algorithm.endswith(PROPORTIONAL) else "warning"


def of_a_power(evidence: Evidence, power: int, whose: str) -> Outcome:
    """For a gradient that is off by a power of the number of ranks, and by nothing else."""
    ranks = evidence.ranks
    factor = float(ranks**power)
    size = f"gradient is {factor:.3g} times that of {whose}"
    is_made_up_for = evidence.has_rates_of(1 / factor)
    scales_the_step = not evidence.is_constant and evidence.has_rates_of(ranks / factor)
    averages_sums = power == -1 and evidence.is_joined and evidence.sums_over_the_batch
    if scales_the_step or (is_made_up_for and (power > 0 or averages_sums)):
        return Outcome("", f"The ranks' {size}, and the learning rate makes up for that.")
    if averages_sums:
        cause = f"{size}, because the loss is a sum over the batch, and the ranks average it."
        return Outcome("warning", cause, fixes.SUMMED_LOSS)
    if power > 0:
        cause = f"{size}, and the learning rate does not make up for that. The ranks seem to sum."
        return Outcome(evidence.level_of_a_factor, cause, fixes.TOO_LARGE)
    cause = f"{size}. The loss or the gradient seems to be divided by the number of ranks twice."
    return Outcome(evidence.level_of_a_factor, cause, fixes.TOO_SMALL)


def of_other_gaps(evidence: Evidence, whose: str, has_an_original: bool) -> Outcome:
    mine, theirs = next(pair for pair in evidence.pairs if not agree(*pair))
    gap, gaps = gap_between(mine, theirs), gradients.gaps_by_tensor(mine, theirs)
    off = {key: each for key, each in gaps.items() if not each.is_a_factor(1, OF_ONE_TENSOR)}
    names = f"{len(off)} tensor(s) ({listed(evidence.first.names[key] for key in off)})"
    for factor in (float(evidence.ranks**power) for power in POWERS):
        if off and all(each.is_a_factor(factor, OF_ONE_TENSOR) for each in off.values()):
            cause = f"gradient of {names} is {factor:.3g} times that of {whose}."
            fix = fixes.TOO_LARGE if factor > 1 else fixes.TOO_SMALL
            return Outcome(evidence.level_of_a_factor, cause, fix)

    cause = f"gradient is {gap.factor:.3g} times as large as that of {whose}"
    if gap.angle > gradients.OF_ALL:
        cause += f", and its direction is off by {percent(gap.angle)}"
    cause += f". It differs in {names}." if 0 < len(off) < len(gaps) else "."
    if evidence.averages_the_turns:
        cause += (
            " The ranks average correctly, but their losses do not add up to the loss of the whole "
            "batch. Each rank may take the mean over its own tokens, or compare its own samples."
        )
        return Outcome("warning", cause, fixes.UNEQUAL_PARTS)
    if has_an_original:
        return Outcome("error", f"{cause} The two scripts compute different things.", fixes.PORT)
    return Outcome("warning", cause, fixes.OTHER_GAP)


def outcome_of(evidence: Evidence, original: str) -> Outcome:
    whose = f"{original} on one process" if original else "one process"
    if evidence.agrees:
        batches = "joined" if evidence.is_joined else "in turn"
        return Outcome("", f"Given the ranks' batches {batches}, {whose} has the same gradients.")
    for power in POWERS:
        if evidence.has_the_factor(float(evidence.ranks**power)):
            return of_a_power(evidence, power, whose)
    return of_other_gaps(evidence, whose, bool(original))


def judge(found: list[Evidence], original: str, verdict: Verdict) -> None:
    outcomes = [(outcome_of(each, original), each) for each in found]
    order = ["error", "warning", ""]
    outcome, evidence = min(outcomes, key=lambda each: order.index(each[0].level))
    if not outcome.level:
        verdict.passed[NAME] = outcome.text
        return
    where = at(evidence.first.stack)
    cause = f"In the step{where}, with the same weights and samples, the ranks' {outcome.text}"
    verdict.add(outcome.level, NAME, cause, outcome.fix)
