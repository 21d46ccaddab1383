"""Turns all the observations of a run into one verdict."""

from __future__ import annotations

from hvdbook.check import (
    builds,
    endings,
    inner_loops,
    preprocessing,
    rates,
    samples,
    validation,
    weights,
    writes,
)
from hvdbook.check.pairs import groups_of, pairs_of
from hvdbook.check.records import Rank
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import Ending, Observations
from hvdbook.findings import listed

OF_THE_STEPS = ("no-broadcast", "not-averaged", "learning-rate-differs", *samples.NAMES)


def judge_data(ranks: list[Rank], framework: str, verdict: Verdict) -> None:
    """Process sets that train different models are allowed to use the same samples."""
    verdicts = []
    for group in groups_of(ranks):
        if len(group) > 1:
            verdicts.append(Verdict(len(group)))
            samples.judge(group, framework, verdicts[-1])
            preprocessing.judge(group, verdicts[-1])
            validation.judge(group, framework, verdicts[-1])
    worst = max(verdicts, key=lambda each: (each.status, len(each.findings), len(each.not_checked)))
    verdict.findings += worst.findings
    verdict.passed |= worst.passed
    verdict.not_checked |= worst.not_checked


def note_shards(ranks: list[Rank], verdict: Verdict) -> None:
    names = list(dict.fromkeys(name for rank in ranks for name in rank.shards))
    if names:
        verdict.not_checked["shards"] = (
            f"{len(names)} tensor(s) ({listed(names)}) serve all ranks through alltoall, and no "
            "optimizer averages them. The check treats them as shards, which are meant to differ."
        )


def judge(seen: Observations, framework: str) -> Verdict:
    ranks = seen.ranks
    verdict = Verdict(len(ranks), steps=seen.steps, hosts=len(seen.stage.hosts))
    verdict.protection = seen.protection
    verdict.summary = (
        f"Watched {verdict.steps} step(s) on {len(ranks)} ranks, until {seen.ending.value}."
    )
    builds.describe(seen, verdict)
    if seen.ending is Ending.NOT_DISTRIBUTED:  # any other finding would only follow from this
        endings.judge(seen, framework, verdict)
        return verdict
    pairs = [pair for pair in pairs_of(ranks) if len(pair.steps) > 1]
    inner = inner_loops.among(list(pairs_of(ranks)))
    if inner:
        verdict.not_checked["inner-loop"] = inner_loops.EXPLANATION
        for rank in ranks:
            inner_loops.join_the_copies(rank)
    if pairs:
        outer = [pair for pair in pairs if pair.optimizer not in inner]
        weights.judge(outer, framework, verdict)
        rates.judge(outer or pairs, framework, verdict)
        judge_data(ranks, framework, verdict)
        builds.judge(seen, verdict)
        note_shards(ranks, verdict)
    else:
        reason = "Fewer than two ranks took two steps."
        verdict.not_checked.update(dict.fromkeys(OF_THE_STEPS, reason))
    writes.judge_refusals(ranks, seen.ending is Ending.REFUSED, bool(pairs), verdict)
    endings.judge(seen, framework, verdict)
    endings.judge_step_counts(seen, pairs, verdict)
    if not (pairs or verdict.errors):
        endings.judge_no_steps(seen, verdict)

    if "same-data" in verdict.errors and "not-averaged" in verdict.passed:
        del verdict.passed["not-averaged"]
        verdict.not_checked["not-averaged"] = (
            "The ranks train on the same samples, so their updates may match without averaging."
        )
    blind = {what: why for rank in ranks for what, why in rank.blind.items()}
    if blind:
        reasons = [f"Some of {what} could not be seen ({why})." for what, why in blind.items()]
        verdict.not_checked["unseen"] = " ".join(reasons)
    return verdict
