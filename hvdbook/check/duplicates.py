"""Finds work that is done twice, other than shared samples: by two ranks, or by two workers."""

from __future__ import annotations

import itertools

from hvdbook.check import fixes
from hvdbook.check.input_streams import (
    FEWEST_BATCHES,
    NEARLY_ALL,
    WORKER,
    is_a_models_input,
    stream_of,
    streams_of,
)
from hvdbook.check.overlaps import are_in_lockstep, shared_samples
from hvdbook.check.places import at
from hvdbook.check.records import Rank
from hvdbook.check.verdict import Verdict

FEWEST_LABELS = 24


def report(level: str, cause: str, fix: str, verdict: Verdict) -> None:
    verdict.passed.pop("same-data", None)
    verdict.not_checked.pop("same-data", None)
    verdict.add(level, "same-data", cause, fix)


def judge_workers(ranks: list[Rank], verdict: Verdict) -> None:
    for rank in ranks:
        sources = [f"{WORKER}0", f"{WORKER}1"]
        if not all(source in rank.batches for source in sources):
            continue
        first, second = (stream_of(rank, source) for source in sources)
        if not (first.is_varied and second.is_varied):
            continue
        if are_in_lockstep(first, second) or shared_samples(first, second, None)[1]:
            cause = (
                f"On rank {rank.number}, the DataLoader's workers all read the same samples. So "
                f"the model{at(rank.sources[sources[0]].stack)} gets each one once for each worker."
            )
            return report("error", cause, fixes.WORKERS, verdict)


def judge_other_inputs(ranks: list[Rank], data: str, framework: str, verdict: Verdict) -> None:
    """Such as a generator's noise, beside the data that the discriminator gets."""
    for source in filter(is_a_models_input, ranks[0].sources):
        streams = streams_of(ranks, source)
        if source == data or len(streams) < 2 or len(streams[0].batches) < FEWEST_BATCHES:
            continue
        first, second, *_ = streams
        if first.is_varied and are_in_lockstep(first, second):
            is_noise = len(first.distinct) > NEARLY_ALL * len(first.samples)
            cause = (
                f"Ranks {first.rank} and {second.rank} give the model"
                f"{at(ranks[0].sources[source].stack)} the same inputs in each step. So this model "
                "learns as if there were only one rank."
            )
            fix = (fixes.OWN_SEED if is_noise else fixes.SHARDING)[framework]
            return report("error", cause, fix, verdict)


def look_shuffled(labels: list[list[int]]) -> bool:
    """Sorted or regular labels may be equal on two ranks that have different samples."""
    flat = list(itertools.chain(*labels))
    changes = sum(one != other for one, other in zip(flat, flat[1:]))
    repeats = any(flat[period:] == flat[:-period] for period in range(1, len(flat) // 2 + 1))
    return len(flat) >= FEWEST_LABELS and changes > len(flat) / 4 and not repeats


def judge_recording(ranks: list[Rank], framework: str, verdict: Verdict) -> None:
    """The run for the comparison with one process has also seen labels and random numbers."""
    if "same-data" in verdict.names:
        return
    first, second, *_ = ranks
    count = min(len(first.labels), len(second.labels))
    have_one_order = first.labels[:count] == second.labels[:count]
    if (
        "same-data" in verdict.not_checked
        and have_one_order
        and look_shuffled(first.labels[:count])
    ):
        cause = (
            f"The loaders of ranks {first.number} and {second.number} give the same labels in the "
            "same order. So both ranks read the same samples, and only their augmentation differs."
        )
        return report("error", cause, fixes.SHARDING[framework], verdict)
    theirs = {draw.digest for draw in second.noise}
    shared = [draw for draw in first.noise if draw.digest in theirs and draw.rows > 1]
    if len({draw.step for draw in shared}) > 1:
        cause = (
            f"Ranks {first.number} and {second.number} draw the same random noise"
            f"{at(shared[0].stack)} in each step. So a step has less variety than on one process."
        )
        report("warning", cause, fixes.OWN_SEED[framework], verdict)
