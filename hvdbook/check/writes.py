"""Judges what the ranks write: shared-file and write-refused."""

from __future__ import annotations

import itertools
from pathlib import Path

from hvdbook.check import fixes
from hvdbook.check.places import Stack, at, is_the_users, shortened
from hvdbook.check.records import Rank
from hvdbook.check.verdict import Verdict
from hvdbook.findings import listed


def is_housekeeping(path: Path, stack: Stack) -> bool:
    """A lock, or a library's own settings and caches. All ranks are meant to write those."""
    if path.suffix == ".lock" or "__pycache__" in path.parts:
        return True
    in_libraries = itertools.takewhile(lambda frame: not is_the_users(frame), stack)
    if any("importlib" in file for file, _, _ in in_libraries):
        return True
    home, here = Path.home().resolve(), Path.cwd()
    is_hidden = path.is_relative_to(home) and str(path.relative_to(home)).startswith(".")
    is_in_the_project = path.is_relative_to(here) and not home.is_relative_to(here)
    return is_hidden and not is_in_the_project


def writers_of(ranks: list[Rank]) -> dict[Path, list[Rank]]:
    writers: dict[Path, list[Rank]] = {}
    for rank in ranks:
        for path, stack in sorted(rank.writes.items()):
            if not is_housekeeping(path, stack):
                writers.setdefault(path, []).append(rank)
    return writers


def described(path: Path, rank: Rank) -> str:
    """The path and the line that opens it. The first write may wait until a buffer is full."""
    return shortened(path) + at(rank.emptied.get(path) or rank.writes.get(path, ()))


def judge(ranks: list[Rank], has_ended: bool, verdict: Verdict) -> None:
    writers = writers_of(ranks)
    shared = [path for path in writers if len(writers[path]) > 1]
    emptied = [
        (path, rank)
        for path, (writer, *_) in writers.items()
        for rank in ranks
        if rank is not writer and path in rank.emptied
    ]
    if shared:
        numbers = sorted({rank.number for path in shared for rank in writers[path]})
        files = listed(described(path, writers[path][0]) for path in shared)
        cause = (
            f"Ranks {listed(numbers)} write the same {len(shared)} file(s): {files}. They "
            "overwrite each other, or mix their output."
        )
        verdict.add("error", "shared-file", cause, fixes.WRITING)
    elif emptied:
        files = listed(described(path, rank) for path, rank in emptied)
        cause = f"Only one rank writes to {files}, but another rank truncates it by opening it."
        verdict.add("warning", "shared-file", cause, fixes.WRITING)
    elif verdict.steps:
        so_far = "" if has_ended else " so far"
        evidence = f"No file was written by more than one rank{so_far}."
        verdict.passed["shared-file"] = evidence


def judge_refusals(ranks: list[Rank], has_stopped: bool, has_steps: bool, verdict: Verdict) -> None:
    """A refusal is no mistake of the script's. It is an error only if it left nothing to judge."""
    refusals = [
        shortened(path) + at(stack)
        for rank in ranks
        for path, stack in rank.refused.items()
        if has_stopped or not is_housekeeping(path, stack)
    ]
    if refusals:
        cause = f"To protect your files, the check refused a change to {listed(refusals)}."
        cause += " The script stopped there." if has_stopped else " The script went on without it."
        level = "error" if has_stopped and not has_steps else "note"
        verdict.add(level, "write-refused", cause, fixes.REFUSED_WRITE)
