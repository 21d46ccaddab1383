"""Judges what the ranks write: shared-file and write-refused."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

from hvdbook.check import fixes
from hvdbook.check.places import Stack, at, is_the_users, shortened
from hvdbook.check.records import Access, Rank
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


class Clash(NamedTuple):
    """What two ranks do to one file."""

    kind: str  # "write", "read" or "empty": what the other rank does while one writes
    ranks: tuple[int, int]
    file: str  # its path, and the line at fault
    first_step: int  # by which the clash has happened
    last_step: int  # after which a rank has still written


def writes_of(rank: Rank) -> dict[Path, Access]:
    """With the line that opens each file. The first write may wait until a buffer is full."""
    found = {}
    for path in sorted(rank.writes.keys() | rank.renamed.keys()):
        accesses = [
            each[path] for each in (rank.emptied, rank.writes, rank.renamed) if path in each
        ]
        if not is_housekeeping(path, (rank.writes.get(path) or rank.renamed[path]).stack):
            stack = next((access.stack for access in accesses if access.stack), ())
            found[path] = Access(stack, set().union(*(access.moments for access in accesses)))
    return found


def clash_over(path: Path, writer: Rank, other: Rank, writes: dict[int, dict]) -> Clash | None:
    """A rename replaces a file all at once, so it cannot spoil a read."""
    written = writes[writer.number][path]
    in_place = [each[path].moments for each in (writer.writes, writer.emptied) if path in each]
    read = other.reads.get(path)
    if path in writes[other.number]:
        kind, access = "write", writes[other.number][path]
    elif read and (races := read.moments & set().union(*in_place)):
        kind, access = "read", Access(read.stack, races)
    elif path in other.emptied:
        kind, access = "empty", other.emptied[path]
    else:
        return None
    first_step, _ = max(min(written.moments), min(access.moments))
    last_step, _ = max(written.moments | access.moments)
    stack = access.stack or written.stack
    return Clash(
        kind, (writer.number, other.number), shortened(path) + at(stack), first_step, last_step
    )


def clashes_of(ranks: list[Rank]) -> list[Clash]:
    writes = {rank.number: writes_of(rank) for rank in ranks}
    clashes = [
        clash_over(path, writer, other, writes)
        for writer, other in itertools.permutations(ranks, 2)
        for path in writes[writer.number]
    ]
    return list(filter(None, clashes))


def judge(clashes: list[Clash], has_ended: bool, verdict: Verdict) -> None:
    shared, races, emptied = (
        [clash for clash in clashes if clash.kind == kind] for kind in ("write", "read", "empty")
    )
    if shared:
        numbers = sorted({number for clash in shared for number in clash.ranks})
        files = list(dict.fromkeys(clash.file for clash in shared))
        cause = (
            f"Ranks {listed(numbers)} write the same {len(files)} file(s): {listed(files)}. They "
            "overwrite each other, or mix their output."
        )
        verdict.add("error", "shared-file", cause, fixes.WRITING)
    elif races:
        writer, reader = races[0].ranks
        cause = (
            f"Rank {reader} reads {listed(clash.file for clash in races)} while rank {writer} may "
            "be writing. No collective lies between the two, so the file may be missing, old or "
            "half written."
        )
        verdict.add("error", "shared-file", cause, fixes.READING)
    elif emptied:
        files = [clash.file for clash in emptied]
        cause = f"Only one rank writes to {listed(files)}, but another truncates it by opening it."
        verdict.add("warning", "shared-file", cause, fixes.WRITING)
    elif verdict.steps:
        so_far = "" if has_ended else " so far"
        verdict.passed["shared-file"] = f"No file was written by more than one rank{so_far}."


def judge_by_host(clashes: list[Clash], verdict: Verdict) -> None:
    """For files that one rank of each host writes."""
    late = [clash.file for clash in clashes if clash.last_step > 0]
    if late:
        cause = (
            f"One rank on each host writes {listed(late)}. On a file system that the hosts share, "
            "they overwrite each other."
        )
        verdict.add("warning", "shared-file", cause, fixes.BY_EACH_HOST)
    else:
        verdict.passed["shared-file"] = (
            f"Before the training, each host prepares {listed(clash.file for clash in clashes)} "
            "for itself. No other file was written by more than one rank."
        )


def judge_refusals(ranks: list[Rank], has_stopped: bool, has_steps: bool, verdict: Verdict) -> None:
    """A refusal is no mistake of the script's. It is an error only if it left nothing to judge."""
    refusals = [
        shortened(path) + at(access.stack)
        for rank in ranks
        for path, access in rank.refused.items()
        if has_stopped or not is_housekeeping(path, access.stack)
    ]
    if refusals:
        cause = f"To protect your files, the check refused a change to {listed(refusals)}."
        cause += " The script stopped there." if has_stopped else " The script went on without it."
        level = "error" if has_stopped and not has_steps else "note"
        verdict.add(level, "write-refused", cause, fixes.REFUSED_WRITE)
