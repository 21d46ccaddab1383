"""Turns all the observations of a run into one verdict."""

from __future__ import annotations

import errno
import os
import re

from hvdbook.check import fixes, rates, samples, weights, writes
from hvdbook.check.pairs import Pair, are_each_alone, groups_of, pairs_of
from hvdbook.check.records import Rank
from hvdbook.check.sandbox import NO_OVERLAYS, no_room
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import Ending, Observations
from hvdbook.findings import listed
from hvdbook.launch import keras_hint

OF_THE_STEPS = ("no-broadcast", "not-averaged", "learning-rate-differs", *samples.NAMES)
LAST_LINES = 15
NO_HOROVOD_STRATEGY = re.compile(
    r"(cannot import name|has no attribute) 'HorovodStrategy'|invalid strategy name.*horovod"
)


def last_output(output: str, rank: int | None = None) -> str:
    lines = output.strip().splitlines()
    its_own = [line for line in lines if re.match(rf"\[(\d+,)?{rank}\]<std", line)]
    return "\n".join((its_own or lines)[-LAST_LINES:]) or "(none)"


def steps_of(ranks: list[Rank]) -> str:
    return listed(f"{rank.steps} on rank {rank.number}" for rank in ranks)


def judge_crash(seen: Observations, framework: str, verdict: Verdict) -> None:
    crashed = [rank for rank in seen.ranks if rank.crash is not None]
    # Prefer the original crash to the Horovod errors that it caused on the other ranks.
    rank = min(crashed, key=lambda rank: "Horovod" in (rank.crash or ""), default=None)
    if rank is None:
        cause = f"The job ended with status {seen.status}. Its last output:\n"
        cause += last_output(seen.output)
    else:
        cause = f"Rank {rank.number} failed after {rank.steps} step(s):\n"
        cause += (rank.crash or "").strip() or last_output(seen.output, rank.number)
    fix = "Fix this error, then run the check again."
    if os.strerror(errno.EOVERFLOW) in cause:
        fix = (
            "The overlay file system that protects your files cannot change files of another owner "
            f"or group. Set {NO_OVERLAYS}=1 to protect them without overlays."
        )
    elif NO_HOROVOD_STRATEGY.search(cause):
        fix = fixes.LIGHTNING
    elif keras_hint.may_apply(framework, os.environ) and keras_hint.SIGNS.search(cause):
        fix = f"This looks like a script for Keras 2. {keras_hint.ADVICE}"
    verdict.add("error", "crashed", cause, fix)


def judge_ending(seen: Observations, framework: str, verdict: Verdict) -> None:
    standstill = seen.standstill
    if seen.ending is Ending.STALLED:
        verdict.add("error", "stall", str(standstill), fixes.STALL)
    elif seen.ending is Ending.TIMEOUT:
        cause = (
            f"No rank took a step or sent a collective for {standstill.seconds:.0f} s. {standstill}"
        )
        verdict.add("error", "timeout", cause.strip(), fixes.TIMEOUT)
    elif seen.ending is Ending.CRASHED:
        judge_crash(seen, framework, verdict)
    elif seen.ending is Ending.FULL:
        verdict.add("error", "failed", no_room(), "Set TMPDIR to a folder with more free space.")
    elif verdict.steps:
        so_far = "" if seen.ending is Ending.FINISHED else " so far"
        verdict.passed["stall"] = f"No rank was left waiting{so_far}."
    if seen.ending is not Ending.FINISHED and verdict.steps:
        verdict.not_checked["the-rest"] = (
            f"Everything that the script does after step {verdict.steps}, such as a final save or "
            "a change of the learning rate."
        )


def judge_step_counts(seen: Observations, pairs: list[Pair], verdict: Verdict) -> None:
    ranks = seen.ranks
    has_idlers = min(rank.steps for rank in ranks) == 0 and verdict.steps > 1
    end_unequal = seen.ending is Ending.FINISHED and any(pair.has_unequal_steps for pair in pairs)
    if verdict.errors or not (has_idlers or end_unequal):
        return
    cause = f"The ranks take unequal numbers of steps: {steps_of(ranks)}."
    if any(rank.joins for rank in ranks):
        cause += " They use join(), so a rank that runs out of data misses the later updates."
        verdict.add("note", "unequal-steps", cause, fixes.AFTER_A_JOIN)
    else:
        cause += " As a result, their weights differ."
        verdict.add("error", "unequal-steps", cause, fixes.UNEQUAL_STEPS)


def judge_samples(ranks: list[Rank], framework: str, verdict: Verdict) -> None:
    """Process sets that train different models are allowed to use the same samples."""
    verdicts = []
    for group in groups_of(ranks):
        if len(group) > 1:
            verdicts.append(Verdict(len(group)))
            samples.judge(group, framework, verdicts[-1])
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


def judge_batch_norm(ranks: list[Rank], verdict: Verdict) -> None:
    layers = list(dict.fromkeys(layer for rank in ranks for layer in rank.local_batch_norms))
    if layers:
        cause = (
            f"{len(layers)} layer(s) ({listed(layers)}) are the framework's own synchronised "
            "BatchNorm. That layer ignores Horovod, so it normalises over one rank's batch only."
        )
        verdict.add("warning", "local-batch-norm", cause, fixes.BATCH_NORM)


def judge_no_steps(seen: Observations, verdict: Verdict) -> None:
    verdict.not_checked.update(dict.fromkeys(OF_THE_STEPS, "Fewer than two ranks took two steps."))
    if verdict.errors:
        return
    cause = f"The script took too few steps to be checked: {steps_of(seen.ranks)}."
    if are_each_alone(seen.ranks):
        cause = "Each rank is alone in its process set, so no ranks can be compared. Raise -np."
    if not verdict.steps:
        cause = f"The script never took a step. Its last output:\n{last_output(seen.output, 0)}"
    verdict.add("error", "no-step", cause, fixes.NO_STEP)


def judge(seen: Observations, framework: str) -> Verdict:
    ranks = seen.ranks
    verdict = Verdict(len(ranks), steps=max(rank.steps for rank in ranks))
    verdict.protection = seen.protection
    verdict.summary = (
        f"Watched {verdict.steps} step(s) on {len(ranks)} ranks, until {seen.ending.value}."
    )
    pairs = [pair for pair in pairs_of(ranks) if len(pair.steps) > 1]
    if pairs:
        weights.judge(pairs, framework, verdict)
        rates.judge(pairs, framework, verdict)
        judge_samples(ranks, framework, verdict)
        judge_batch_norm(ranks, verdict)
        note_shards(ranks, verdict)
    if seen.sees_writes:
        writes.judge(ranks, seen.ending is Ending.FINISHED, verdict)
    else:
        verdict.not_checked["shared-file"] = "This kernel does not let seccomp report the writes."
    writes.judge_refusals(ranks, seen.ending is Ending.REFUSED, bool(pairs), verdict)
    judge_ending(seen, framework, verdict)
    judge_step_counts(seen, pairs, verdict)
    if not pairs:
        judge_no_steps(seen, verdict)

    is_on_the_same_batches = "same-data" in verdict.errors
    if is_on_the_same_batches and "not-averaged" in verdict.passed:
        del verdict.passed["not-averaged"]
        verdict.not_checked["not-averaged"] = (
            "The ranks train on the same samples, so their updates may match without averaging."
        )
    blind = {what: why for rank in ranks for what, why in rank.blind.items()}
    if blind:
        reasons = [f"Some of {what} could not be seen ({why})." for what, why in blind.items()]
        verdict.not_checked["unseen"] = " ".join(reasons)
    return verdict
