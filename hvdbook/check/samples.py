"""Judges what the ranks train on: same-data and no-reshuffle.

A sample is identified by a digest of its values or of what its data set holds for it. A new epoch
is recognised only by samples that repeat.
"""

from __future__ import annotations

import itertools
from array import array
from dataclasses import dataclass

from hvdbook.check import duplicates, fixes
from hvdbook.check.input_streams import (
    LOADER,
    LOSS,
    NEARLY_ALL,
    InputStream,
    choose_source,
    streams_of,
)
from hvdbook.check.overlaps import are_in_lockstep, shared_samples, steps_in_lockstep
from hvdbook.check.places import at
from hvdbook.check.records import Rank
from hvdbook.check.verdict import Verdict

STRETCH_SAMPLES = 32  # a shorter run of samples may consist of repeats by chance
OPENING_SAMPLES = 16  # the length of the prefix used to search for a repeated epoch
NAMES = ("same-data", "no-reshuffle")


def first_epoch(streams: list[InputStream]) -> int | None:
    """The number of steps before a stretch in which almost no sample is new to the job."""
    seen: set[int] = set()
    stretch = 0  # in samples
    epoch = 0
    for step, batches in enumerate(
        itertools.zip_longest(*(stream.batches for stream in streams)), 1
    ):
        samples = [sample for batch in batches if batch for sample in batch]
        stretch += len(samples)
        if sum(sample in seen for sample in samples) < NEARLY_ALL * len(samples):
            stretch = 0
            epoch = step
        if stretch >= STRETCH_SAMPLES:
            return epoch
        seen.update(samples)
    return None


def has_seen_all_of_its_own(stream: InputStream) -> bool:
    first_two_thirds = stream.samples[: 2 * len(stream.samples) // 3]
    return len(set(first_two_thirds)) > 0.98 * len(stream.distinct)


def sharing(
    first: InputStream, second: InputStream, epoch: int | None, where: str
) -> tuple[str, str] | None:
    """The level and the cause of a same-data finding, if these two streams show one."""
    ranks = f"Ranks {first.rank} and {second.rank}"
    steps = min(len(first.batches), len(second.batches))
    if are_in_lockstep(first, second):
        in_lockstep = steps_in_lockstep(first, second)
        return "error", (
            f"{ranks} give the model{where} the same samples in {in_lockstep} of {steps} steps. "
            "One of the two ranks adds nothing to the training."
        )
    on_both, is_beyond_chance = shared_samples(first, second, epoch)
    if not is_beyond_chance:
        return None
    sizes = len(first.distinct), len(second.distinct)
    together = len(first.distinct | second.distinct)
    are_fixed = has_seen_all_of_its_own(first) and has_seen_all_of_its_own(second)
    if are_fixed and min(sizes) < NEARLY_ALL * together:
        return "error", (
            f"The shards overlap. {ranks} give the model{where} {sizes[0]} and {sizes[1]} "
            f"distinct samples, and {sum(sizes) - together} of those are on both ranks."
        )
    return "warning", (
        f"{ranks} give the model{where} {on_both} of the same samples within the first "
        f"{epoch or steps} steps, at different times. Each rank seems to shuffle the whole data "
        "set by itself. The model still trains, but an epoch does not use each sample exactly once."
    )


def period(stream: InputStream) -> int | None:
    """The number of samples after which the order repeats. A reused batch is not an epoch."""
    samples, batch_size = stream.samples, len(stream.batches[0])
    if stream.is_constant or stream.batches[:1] == stream.batches[1:2]:
        return None
    least = max(OPENING_SAMPLES, batch_size)
    opening = samples[:OPENING_SAMPLES]
    for start in range(batch_size + 1, len(samples) - least + 1):
        if samples[start] != opening[0] or samples[start : start + OPENING_SAMPLES] != opening:
            continue
        again = samples[start : 2 * start]
        in_place = sum(one == other for one, other in zip(samples, again))
        if len(again) >= min(start, 2 * least) and in_place >= NEARLY_ALL * len(again):
            return start
    return None


def is_well_into_a_second_epoch(stream: InputStream) -> bool:
    """Far enough for period() to have found a repeated order."""
    repeated = len(stream.samples) - len(stream.distinct)
    return repeated >= 2 * max(OPENING_SAMPLES, len(stream.batches[0]))


@dataclass
class Data:
    streams: list[InputStream]
    epoch: int | None  # the number of steps in the first epoch, if its end was seen
    where: str
    losses_differ: bool
    planned: list[InputStream]  # what the ranks' samplers give in an epoch, if that is known

    @property
    def why_no_epoch_is_known(self) -> str:
        if self.streams[0].is_constant:
            return "All steps have the same samples."
        if not self.streams[0].is_varied:
            return "The model's inputs repeat too often to show where an epoch ends."
        return (
            "No second epoch was seen. Either the script did not get far enough in the time "
            "allowed, or random augmentation makes each sample look new."
        )


def judge_sharing(data: Data, framework: str, verdict: Verdict) -> None:
    streams = data.streams
    found = [sharing(*two, data.epoch, data.where) for two in itertools.combinations(streams, 2)]
    if not (any(found) or data.epoch):
        found = [sharing(*two, None, data.where) for two in itertools.combinations(data.planned, 2)]
    if any(found):
        level, cause = min(filter(None, found), key=lambda each: each[0] != "error")
        if streams[0].is_constant and data.losses_differ:
            level = "warning"
            cause = (
                f"All ranks give the model{data.where} the same inputs in each step, though "
                "their losses differ. That is fine if each rank has its own targets, as when "
                "training on a graph."
            )
        verdict.add(level, "same-data", cause, fixes.SHARDING[framework])
        return
    if data.epoch and (streams[0].is_varied or streams[0].is_constant):
        count = sum(len(batch) for stream in streams for batch in stream.batches[: data.epoch])
        verdict.passed["same-data"] = (
            f"In their first {count} samples, the ranks overlap no more than random draws would. "
            "After that, the samples repeat."
        )
    elif data.planned:
        count = sum(len(stream.samples) for stream in data.planned)
        verdict.passed["same-data"] = (
            f"In the first {count} samples that their samplers give in an epoch, the ranks "
            "overlap no more than random draws would."
        )
    else:
        verdict.not_checked["same-data"] = (
            f"The ranks may or may not share samples. {data.why_no_epoch_is_known}"
        )


def judge_order(data: Data, framework: str, verdict: Verdict) -> None:
    for stream in data.streams:
        if length := period(stream):
            cause = (
                f"After {length} samples, rank {stream.rank} gives the model{data.where} the same "
                "samples again, in the same order."
            )
            verdict.add("warning", "no-reshuffle", cause, fixes.SHUFFLING[framework])
            return
    if (
        data.epoch
        and data.streams[0].is_varied
        and any(map(is_well_into_a_second_epoch, data.streams))
    ):
        verdict.passed["no-reshuffle"] = "The samples are in a different order in the second epoch."
    else:
        verdict.not_checked["no-reshuffle"] = data.why_no_epoch_is_known


def judge(ranks: list[Rank], framework: str, verdict: Verdict) -> None:
    source = choose_source(ranks)
    if source is None:
        reason = "The check saw no model input that distinguishes one sample from another."
        verdict.not_checked.update(dict.fromkeys(NAMES, reason))
        return
    streams = streams_of(ranks, source)
    where = at(next(rank.sources[source] for rank in ranks if source in rank.sources).stack)
    epoch = first_epoch(streams)
    loader = next((name for name in ranks[0].batches if name.startswith(LOADER)), LOADER)
    loaded = streams_of(ranks, loader)
    planned = []
    if epoch is None and len(loaded) == len(streams):  # augmentation may disguise repeats
        streams, epoch = loaded, first_epoch(loaded)
        planned = [
            InputStream(rank.number, [array("q", batch) for batch in rank.planned])
            for rank in ranks
            if all(each.planned for each in ranks)
        ]
    losses = {rank.batches[LOSS][0] for rank in ranks if LOSS in rank.batches}
    data = Data(streams, epoch, where, len(losses) > 1, planned)
    judge_sharing(data, framework, verdict)
    judge_order(data, framework, verdict)
    if "same-data" not in verdict.names:
        duplicates.judge_workers(ranks, verdict)
    if "same-data" not in verdict.names:
        duplicates.judge_other_inputs(ranks, source, framework, verdict)
