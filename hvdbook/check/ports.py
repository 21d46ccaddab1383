"""Judges what a port and its original must share, apart from their gradients."""

from __future__ import annotations

import math

from hvdbook.check import fixes
from hvdbook.check.equality import NAME, SAME_RATE, Evidence
from hvdbook.check.records import Rank
from hvdbook.check.verdict import Verdict
from hvdbook.findings import listed


def judge_models(ranks: Rank, alone: Rank, original: str, verdict: Verdict) -> bool:
    """Returns whether the two scripts train different tensors, or use different optimizers."""
    both = [list(each.gradients.values()) for each in (ranks, alone)]
    if not all(both):
        return False
    mine, theirs = ({key: name for one in each for key, name in one.names.items()} for each in both)
    algorithms = [sorted({one.algorithm for one in each}) for each in both]
    if mine.keys() != theirs.keys():
        only_here = listed(mine[key] for key in mine if key not in theirs) or "nothing"
        only_there = listed(theirs[key] for key in theirs if key not in mine) or "nothing"
        cause = (
            f"The two scripts train tensors of different shapes. Only this one trains {only_here}, "
            f"and only {original} trains {only_there}."
        )
    elif algorithms[0] != algorithms[1]:
        cause = f"This script uses {listed(algorithms[0])}, and {original} {listed(algorithms[1])}."
    else:
        return False
    verdict.add("error", NAME, cause, fixes.PORT)
    return True


def other_settings(evidence: Evidence) -> list[str]:
    """A learning rate may be scaled by the number of ranks, and a warm-up may differ."""
    mine = list(evidence.recorded.values())
    theirs = [*evidence.joined.values(), *evidence.in_turn.values()]
    found = [
        f"{name} is {value:g} here and {theirs[0].settings[name]:g} there"
        for name, value in mine[0].settings.items()
        if not math.isclose(value, theirs[0].settings[name])
    ]
    are_constant = all(len({each.rate for each in side}) == 1 for side in (mine, theirs))
    lower, higher = sorted([mine[0].rate, theirs[0].rate])
    if are_constant and higher > lower * evidence.ranks * (1 + SAME_RATE):
        found.append(f"the learning rate is {mine[0].rate:g} here and {theirs[0].rate:g} there")
    return found


def judge_settings(found: list[Evidence], original: str, verdict: Verdict) -> None:
    differences = [text for evidence in found for text in other_settings(evidence)]
    if differences and NAME in verdict.passed:
        del verdict.passed[NAME]
        cause = f"The gradients equal those of {original}, but {listed(differences)}."
        verdict.add("warning", NAME, cause, fixes.PORT)
