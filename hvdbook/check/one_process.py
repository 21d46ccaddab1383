"""Runs the comparison with one process. in_env/comparison records and replays the batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvdbook.check import duplicates, equality, gradients, ports, rates, sandbox
from hvdbook.check.endings import cause_of_the_crash
from hvdbook.check.equality import NAME, Evidence
from hvdbook.check.limits import Limits
from hvdbook.check.pairs import groups_of
from hvdbook.check.records import Gradient, Rank
from hvdbook.check.stage import Stage
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import Ending, Observations, observe
from hvdbook.envs.environments import Environment
from hvdbook.launch.launcher import Job

RECORDED_STEPS = 4
SPARE_STEPS = 3  # the first step, one for a prefetcher, and one for a second optimizer
WINDOWS = range(2, RECORDED_STEPS + 1)  # window 2 holds the batches that come after step 1
NO_LOADER = "The batches do not come straight from a DataLoader, from fit() or from tf.data."

Entry = tuple[int, list[int]]  # of a plan: a recorded window, and the ranks whose batches to join


class NotComparable(Exception):
    """Its message says why."""


def obstacle(seen: Observations, job: Job, verdict: Verdict) -> str:
    """What the main run has shown that rules a comparison out."""
    if groups_of(seen.ranks) != [seen.ranks] or "shards" in verdict.not_checked:
        return "The ranks are meant to hold different weights."
    if "inner-loop" in verdict.not_checked:
        return "An inner loop depends on the batch that it is given."
    if seen.has("adasum"):
        return "Adasum is meant to give another gradient than one process."
    # Without a loader, the recording is still worth making if it may show shared noise.
    if not (seen.has("loader") or job.script.source.calls_to("randn_like", "rsample")):
        return NO_LOADER
    return ""


def failure_of(run: Observations) -> str:
    if blind := [why for rank in run.ranks for why in rank.blind.values()]:
        return f"The check failed with: {blind[0]}"
    if run.ending is Ending.CRASHED:
        return f"It failed with: {cause_of_the_crash(run).splitlines()[-1]}"
    return f"It took {run.steps} step(s), until {run.ending.value}."


def recorded_gradients(recording: Observations) -> dict[tuple[int, int], Gradient]:
    first, *others = recording.ranks
    if recording.steps < 2:
        raise NotComparable(f"The ranks' batches could not be recorded. {failure_of(recording)}")
    if not first.gradients:
        raise NotComparable("No optimizer of the framework applies the gradients.")
    for other in others:
        for key in first.gradients.keys() & other.gradients.keys():
            mine, theirs = first.gradients[key], other.gradients[key]
            if mine.is_pinned and not gradients.agree(mine.sketches, theirs.sketches):
                raise NotComparable("The ranks combine their weights, and not their gradients.")
    if not any(each.loaders for each in first.gradients.values()):
        raise NotComparable(NO_LOADER)
    return {key: each for key, each in first.gradients.items() if each.is_pinned}


def plans(ranks: int) -> Iterator[list[Entry]]:
    """Joined batches, each rank's in turn, and a repeat. Some scripts cannot take joined ones."""
    everyone = list(range(ranks))
    in_turn = [(WINDOWS[0], [rank]) for rank in everyone]
    yield [*((window, everyone) for window in WINDOWS), *in_turn, (WINDOWS[0], everyone)]
    yield [*in_turn, in_turn[0]]


def evidence_of(
    recorded: dict[tuple[int, int], Gradient], alone: Rank, plan: list[Entry], ranks: list[Rank]
) -> list[Evidence]:
    """One for each optimizer that trains the same tensors in both runs."""
    is_constant = rates.constant_global_batch(ranks, alone) is not None
    draws = "draws-for-a-batch" in alone.traits
    found: dict[int, Evidence] = {}
    for (step, optimizer), replayed in sorted(alone.gradients.items()):
        place = step - replayed.lag - WINDOWS[0]
        if not (replayed.is_pinned and replayed.is_replayed and 0 <= place < len(plan)):
            continue
        window, whose = plan[place]
        of_the_ranks = recorded.get((window + replayed.lag, optimizer))
        if of_the_ranks and of_the_ranks.sketches.keys() == replayed.sketches.keys():
            evidence = found.setdefault(optimizer, Evidence(len(ranks), is_constant, draws))
            evidence.add(window, whose, of_the_ranks, replayed)
    return [evidence for evidence in found.values() if evidence.pairs]


def replay(
    recording: Observations, job: Job, environment: Environment, limits: Limits
) -> tuple[Observations, list[Evidence]]:
    recorded = recorded_gradients(recording)
    for plan in plans(len(recording.ranks)):
        stage = replace(recording.stage, hosts=(1,), plan=plan)
        run = observe(job, environment, limits._replace(steps=len(plan) + SPARE_STEPS), stage)
        found = evidence_of(recorded, run.ranks[0], plan, recording.ranks)
        if found or not (run.ending is Ending.CRASHED and run.steps):
            break
    return run, found


def compare_gradients(
    seen: Observations,
    job: Job,
    original: Job,
    environment: Environment,
    limits: Limits,
    verdict: Verdict,
) -> None:
    if reason := obstacle(seen, job, verdict):
        raise NotComparable(reason)
    with sandbox.scratch_folder() as scratch:
        (scratch / "recording").mkdir()
        stage = replace(seen.stage.on_one_host(), recording=str(scratch / "recording"))
        enough = limits._replace(steps=RECORDED_STEPS)
        recording = observe(job, environment, enough, stage, scratch=scratch)
        duplicates.judge_recording(recording.ranks, job.script.framework, verdict)
        run, found = replay(recording, original, environment, limits)

    alone = run.ranks[0]
    rates.judge_scaling(seen.ranks, alone, verdict)
    name = original.script.path.name if original is not job else ""
    if name and ports.judge_models(recording.ranks[0], alone, name, verdict):
        return
    if not found:
        has_run_well = run.ending is Ending.STEPS and not alone.blind
        why = "It takes another number of them for a step." if has_run_well else failure_of(run)
        raise NotComparable(f"One process could not train on the ranks' batches. {why}")
    if not all(each.agrees for each in found):
        if not all(each.is_repeatable for each in found):
            raise NotComparable(
                "One process gives different gradients for the same weights and batch. So they "
                "also depend on earlier steps, or on random numbers that the check cannot fix."
            )
        if recording.has("inner-gradient"):
            raise NotComparable("An inner loop depends on the batch that it is given.")
    equality.judge(found, name, verdict)
    if name:
        ports.judge_settings(found, name, verdict)


def compare(
    seen: Observations,
    job: Job,
    original: Job,
    environment: Environment,
    limits: Limits,
    verdict: Verdict,
) -> None:
    """`original` is the one process. It is the job itself, unless --against names another."""
    if verdict.errors:
        verdict.not_checked[NAME] = "The comparison with one process needs a run without errors."
        return
    # A script may wait for ranks that are not there.
    patience = 3 * (seen.start_seconds + seen.seconds_per_step * len(seen.ranks)) + 10
    limits = limits._replace(seconds=float("inf"), timeout=patience)
    try:
        compare_gradients(seen, job, original, environment, limits, verdict)
    except NotComparable as reason:
        verdict.not_checked[NAME] = str(reason)
        if original is not job:
            cause = f"The script could not be compared with {original.script.path.name}. {reason}"
            verdict.add(
                "error", "failed", cause, "Remove that obstacle, or check without --against."
            )
    if not rates.has_judged_scaling(verdict):
        stage = Stage((1,), seen.stage.gpus, seen.stage.imitates_gpus)
        run = observe(job, environment, limits._replace(steps=rates.STEPS_ALONE), stage)
        rates.judge_scaling(seen.ranks, run.ranks[0], verdict)
