"""Judges whether all ranks prepare their data in the same way: preprocessing-differs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from hvdbook.check import fixes
from hvdbook.check.places import at
from hvdbook.check.records import Fitted, Rank
from hvdbook.check.verdict import Verdict
from hvdbook.findings import listed

NAME = "preprocessing-differs"
SAME_STATISTIC = 1e-4
OF_TOKENS = re.compile(r"class|label|vocab|stoi|itos|token|word", re.IGNORECASE)


def are_close(mine: Iterable[float], theirs: Iterable[float]) -> bool:
    options = {"rel_tol": SAME_STATISTIC, "abs_tol": SAME_STATISTIC / 100}
    pairs = zip(mine, theirs)
    return all(math.isclose(one, other, **options) or math.isnan(one) for one, other in pairs)


def difference(name: str, mine: Fitted, theirs: Fitted) -> tuple[str, str] | None:
    """A finding's level, and what differs."""
    if mine.kind == "vocabulary":
        shared = [token for token in mine.values if token in theirs.values]
        moved = [token for token in shared if mine.values[token] != theirs.values[token]]
        if not shared and OF_TOKENS.search(name):  # others may number a rank's own files
            return "error", "gives the same ids to entirely different tokens."
        if not moved:
            return None
        ids = f"{mine.values[moved[0]]} on one rank and {theirs.values[moved[0]]} on the other"
        effect = "So the averaged gradient mixes up different tokens."
        if mine.kept and mine.kept == theirs.kept:
            effect = (
                "The broadcast of the Cookbook's Horovod then gives all ranks a vocabulary that "
                "knows only one shard. With a stock one, the gradient mixes up different tokens."
            )
        return "error", (
            f"gives {len(moved)} of {len(shared)} tokens different ids. For example, {moved[0]!r} "
            f"is {ids}. {effect}"
        )
    if not are_close(mine.values, theirs.values) and mine.kept and mine.kept == theirs.kept:
        return "warning", (
            "was fitted to different samples. The broadcast then gives all ranks the statistics "
            "of one shard."
        )
    if are_close(mine.kept or mine.values, theirs.kept or theirs.values):
        return None
    what = "holds different statistics"
    if mine.kind == "table":
        what = "was standardised with each rank's own mean and deviation"
    return "warning", f"{what}. So one sample looks different to the model on each rank."


def judge(ranks: list[Rank], verdict: Verdict) -> None:
    first, *others = ranks
    compared = []
    found = []
    for other in others:
        for name, mine in first.fitted.items():
            theirs = other.fitted.get(name)
            if theirs is None or theirs.kind != mine.kind:
                continue
            compared.append(name)
            if result := difference(name, mine, theirs):
                level, what = result
                both = f"On ranks {first.number} and {other.number}"
                found.append((level, f"{both}, {name}{at(mine.stack)} {what}"))
    if found:
        level, cause = min(found, key=lambda each: each[0] != "error")
        verdict.add(level, NAME, cause, fixes.PREPROCESSING)
    elif compared:
        verdict.passed[NAME] = f"All ranks have fitted the same values for {listed(compared)}."
