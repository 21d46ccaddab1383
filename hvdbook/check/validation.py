"""Judges whether a validation result covers all of the samples: partial-validation."""

from __future__ import annotations

from hvdbook.check import fixes
from hvdbook.check.input_streams import NEARLY_ALL, choose_source, stream_of
from hvdbook.check.places import at, place
from hvdbook.check.records import Rank, Validation
from hvdbook.check.verdict import Verdict


def share(part: frozenset[int], whole: set[int] | frozenset[int]) -> float:
    return len(part & whole) / len(part)


def held_out(rank: Rank, source: str) -> list[Validation]:
    """Leaves out a teacher's calls, which come in every step, and anything on training samples."""
    trained_on = stream_of(rank, source).distinct
    moments = {(place(each.stack), each.step) for each in rank.validations}
    in_each_step = {line for line, step in moments if (line, step + 1) in moments}
    return [
        each
        for each in rank.validations
        if place(each.stack) not in in_each_step
        and share(each.samples, trained_on) < 0.5
        and (each.origin or each.width == rank.sources[source].width)
    ]


def is_a_shard(stretch: Validation, mine: list[Validation], theirs: list[Validation]) -> bool:
    """Samples that differ by rank must also come again, or they may just be random."""
    if stretch.origin == "shard":
        return True
    again = [each for each in mine if each is not stretch and each.width == stretch.width]
    beside = [each for each in theirs if (each.step, each.width) == (stretch.step, stretch.width)]
    is_fixed = any(share(stretch.samples, each.samples) > NEARLY_ALL for each in again)
    return is_fixed and any(share(stretch.samples, each.samples) < 0.5 for each in beside)


def judge(ranks: list[Rank], framework: str, verdict: Verdict) -> None:
    source = choose_source(ranks)
    first, second, *_ = ranks
    if source is None or source not in first.batches:
        return
    mine = held_out(first, source)
    for stretch in mine:
        if not stretch.is_combined and is_a_shard(stretch, mine, second.validations):
            cause = (
                f"After step {stretch.step}, rank {first.number} validates{at(stretch.stack)} on "
                "its own shard, and no collective combines the ranks' results. So the result "
                "covers only a part of the validation set."
            )
            verdict.add("warning", "partial-validation", cause, fixes.VALIDATION[framework])
            return
