"""Judges how a run has ended: crashed, stall, timeout, no-step and not-distributed."""

from __future__ import annotations

import errno
import os
import re

from hvdbook.check import fixes
from hvdbook.check.pairs import Pair, are_each_alone
from hvdbook.check.places import at
from hvdbook.check.records import Rank
from hvdbook.check.sandbox import NO_OVERLAYS, no_room
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import Ending, Observations
from hvdbook.findings import listed
from hvdbook.launch import keras_hint

LAST_LINES = 15
NO_HOROVOD_STRATEGY = re.compile(
    r"(cannot import name|has no attribute) 'HorovodStrategy'|invalid strategy name.*horovod"
)
OF_ANOTHER_RANK = re.compile(r"Horovod|Connection (closed|reset) by peer")
NEITHER = "The script has started neither Horovod nor torch.distributed"


def last_output(output: str, rank: int | None = None) -> str:
    lines = output.strip().splitlines()
    its_own = [line for line in lines if re.match(rf"\[(\d+,)?{rank}\]<std", line)]
    return "\n".join((its_own or lines)[-LAST_LINES:]) or "(none)"


def steps_of(ranks: list[Rank]) -> str:
    return listed(f"{rank.steps} on rank {rank.number}" for rank in ranks)


def cause_of_the_crash(seen: Observations) -> str:
    crashed = [rank for rank in seen.ranks if rank.crash is not None]
    # Prefer the original crash to the errors that it caused on the other ranks.
    rank = min(
        crashed, key=lambda rank: bool(OF_ANOTHER_RANK.search(rank.crash or "")), default=None
    )
    if rank is None:
        output = last_output(seen.output)
        return f"The job ended with status {seen.status}. Its last output:\n{output}"
    message = (rank.crash or "").strip() or last_output(seen.output, rank.number)
    return f"Rank {rank.number} failed after {rank.steps} step(s):\n{message}"


def judge_crash(seen: Observations, framework: str, verdict: Verdict) -> None:
    cause = cause_of_the_crash(seen)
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


def judge(seen: Observations, framework: str, verdict: Verdict) -> None:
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
    elif seen.ending is Ending.NOT_DISTRIBUTED:
        cause = f"{NEITHER} before its first step, so each process trains by itself."
        verdict.add("error", "not-distributed", cause, fixes.NOT_DISTRIBUTED)
        return
    elif seen.ending is Ending.SESSION:
        stack = next(rank.session for rank in seen.ranks if rank.session)
        cause = (
            f"The script builds its training step{at(stack)} for a TensorFlow 1 session, in which "
            "the check cannot see the steps."
        )
        verdict.add("error", "no-step", cause, fixes.SESSION)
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


def judge_no_steps(seen: Observations, verdict: Verdict) -> None:
    cause = f"The script took too few steps to be checked: {steps_of(seen.ranks)}."
    if are_each_alone(seen.ranks):
        cause = "Each rank is alone in its process set, so no ranks can be compared. Raise -np."
    if not verdict.steps:
        cause = "The script never took a step" if seen.library else f"{NEITHER}, and took no step"
        cause += f". Its last output:\n{last_output(seen.output, 0)}"
    verdict.add("error", "no-step", cause, fixes.NO_STEP)
