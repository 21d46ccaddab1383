"""Judges the learning rates: between the ranks, and against a run on one rank."""

from __future__ import annotations

from hvdbook.check import fixes
from hvdbook.check.drift import state_starts_apart
from hvdbook.check.input_streams import choose_source, is_a_models_input
from hvdbook.check.pairs import Pair, groups_of, same_rates
from hvdbook.check.places import at
from hvdbook.check.records import SAMPLE_BYTES, Rank, Step
from hvdbook.check.verdict import Verdict
from hvdbook.findings import listed

UNSCALED = "learning-rate-unscaled"
STEPS_ALONE = 3  # by this step, a warm-up has moved past the single-process learning rate


def rates_of(step: Step) -> str:
    return listed(f"{rate:.7g}" for rate in step.rates)


def judge(pairs: list[Pair], framework: str, verdict: Verdict) -> None:
    name = "learning-rate-differs"
    for pair in pairs:
        unequal = pair.steps_with_unequal_rates()
        if not unequal:
            continue
        one, other = unequal[0]
        is_from_the_start = one is pair.steps[0][0]
        if is_from_the_start and state_starts_apart(pair) and "no-broadcast" in verdict.errors:
            verdict.not_checked[name] = (
                "The learning rates differ as part of the optimizer's state. See no-broadcast."
            )
            return
        if is_from_the_start and len(unequal) == 1 and is_made_equal(pair):
            continue
        cause = (
            f"In step {one.number}{at(one.layout.stack)}, the learning rate is {rates_of(one)} on "
            f"rank {pair.first.number} and {rates_of(other)} on rank {pair.second.number}. It "
            f"differs in {len(unequal)} of {len(pair.steps)} steps, so the weights diverge."
        )
        verdict.add("error", name, cause, fixes.RATES[framework])
        return

    steps = max(pairs, key=lambda pair: len(pair.steps)).steps
    first, last = steps[0][0], steps[-1][0]
    if first.rates:
        evidence = (
            f"All ranks use the same learning rate: {rates_of(first)} in the first step and "
            f"{rates_of(last)} in the last."
        )
        verdict.passed[name] = evidence
    else:
        verdict.not_checked[name] = "No optimizer with a learning rate was seen."


def is_made_equal(pair: Pair) -> bool:
    """Whether a broadcast after the first step has made the weights equal."""
    return any(one.after == other.after for one, other in pair.steps[1:2])


def first_steps(rank: Rank) -> list[Step]:
    steps = [step for optimizer in rank.optimizers.values() for step in optimizer.values()]
    return [step for step in steps if step.number < STEPS_ALONE + 1 and step.rates]


def global_batch(ranks: list[Rank], width: int, step: int) -> int:
    """The samples of all these ranks in a step. Another script names its model differently."""
    total = 0
    for rank in ranks:
        sources = list(filter(is_a_models_input, rank.batches))
        alike = [name for name in sources if rank.sources[name].width == width] or sources
        batches = [batch for name in alike for batch in rank.batches[name][step - 1 : step]]
        total += max(map(len, batches), default=0) // SAMPLE_BYTES
    return total


def constant_global_batch(ranks: list[Rank], alone: Rank) -> int | None:
    """The samples in a step, if the ranks together take as many as one rank does alone."""
    group = max(groups_of(ranks), key=len)
    source = choose_source(group)
    if source is None:
        return None
    width = next(rank.sources[source].width for rank in group if source in rank.sources)
    # After its first step, the one process may have been given the ranks' batches.
    if global_batch(group, width, 1) != global_batch([alone], width, 1):
        return None
    return global_batch(group, width, 2) or None  # the first step may include a trial pass


def has_judged_scaling(verdict: Verdict) -> bool:
    return UNSCALED in [*verdict.names, *verdict.passed, *verdict.not_checked]


def judge_scaling(ranks: list[Rank], alone: Rank, verdict: Verdict) -> None:
    name = UNSCALED
    among_others = max(ranks, key=lambda rank: rank.steps)
    steps = list(zip(first_steps(among_others), first_steps(alone)))
    if not steps:
        verdict.not_checked[name] = "No learning rate was seen in a run on one rank."
        return
    changed = [(many, one) for many, one in steps if not same_rates(many, one)]
    if changed:
        many, one = changed[-1]
        verdict.passed[name] = (
            f"In step {many.number}, the learning rate is {rates_of(many)}, compared with "
            f"{rates_of(one)} in a run on one rank."
        )
        return
    if samples := constant_global_batch(ranks, alone):
        verdict.passed[name] = (
            f"A step has {samples} samples on {verdict.ranks} ranks, as it has on one rank, so "
            "the learning rate can stay the same."
        )
        return
    step, _ = steps[-1]
    cause = (
        f"In step {step.number}{at(step.layout.stack)}, the learning rate is {rates_of(step)} "
        f"both in a run on one rank and in a run on {verdict.ranks} ranks."
    )
    verdict.add("note", name, cause, fixes.SCALING)
