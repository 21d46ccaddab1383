"""Reads what a rank reports, as it arrives. in_env/observer/recorder.py writes it."""

from __future__ import annotations

import base64
import json
import re
import struct
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdbook.check.places import Stack, parse_stack

DIGEST = struct.Struct("4d")  # a random projection of a tensor, which roughly preserves distances
Digest = tuple[float, ...]
SAMPLE_BYTES = 8


class Tensor(NamedTuple):
    key: str  # the same on all ranks
    name: str
    is_trained: bool


class Layout(NamedTuple):
    """The tensors that an optimizer's steps report on."""

    tensors: list[Tensor]
    places: dict[str, int]  # the index of each key among the digests
    members: list[int] | None  # the ranks of the optimizer's process set
    stack: Stack


class Source(NamedTuple):
    """A model that is trained on some input."""

    width: int  # numbers in a sample
    stack: Stack


@dataclass
class Step:
    number: int
    layout: Layout
    before: bytes
    after: bytes
    gradients: bytes
    state: bytes
    rates: list[float]

    def digest(self, part: bytes, key: str) -> Digest:
        """`part` is before, after or gradients."""
        return DIGEST.unpack_from(part, self.layout.places[key] * DIGEST.size)


Turn = tuple[int, int]  # the joins so far, and the optimizer's steps since the last one


@dataclass
class Rank:
    number: int
    process: int | None = None
    steps: int = 0
    optimizers: dict[str, dict[Turn, Step]] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    batches: dict[str, list[bytes]] = field(default_factory=dict)  # a digest of each sample
    writes: dict[Path, Stack] = field(default_factory=dict)
    emptied: dict[Path, Stack] = field(default_factory=dict)
    refused: dict[Path, Stack] = field(default_factory=dict)  # the changes that it was denied
    joins: int = 0
    sent: dict[str, Stack] = field(default_factory=dict)  # collectives that no call waits for
    horovods_threads: set[str] = field(default_factory=set)
    warns_of_stalls: bool = False  # whether this rank's Horovod prints stall warnings
    sleeps_until: float = 0
    local_batch_norms: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)  # tensors that are meant to differ by rank
    blind: dict[str, str] = field(default_factory=dict)  # what was not seen, and why
    has_enough: bool = False
    has_ended: bool = False
    crash: str | None = None  # its traceback, or its message


class Reader:
    """Follows the files of one rank."""

    def __init__(self, folder: Path, number: int) -> None:
        self.rank = Rank(number)
        self.stem = folder / f"rank-{number}"
        self.view = bytes(folder / "view")  # the sandbox's prefix for paths, which we take off
        self.offsets: Counter[str] = Counter()
        self.layouts: dict[str, Layout] = {}
        self.turns: Counter[str] = Counter()

    def new_lines(self, suffix: str) -> bytes:
        try:
            with self.stem.with_suffix(suffix).open("rb") as file:
                file.seek(self.offsets[suffix])
                text = file.read()
        except FileNotFoundError:
            return b""
        whole_lines = text[: text.rfind(b"\n") + 1]
        self.offsets[suffix] += len(whole_lines)
        return whole_lines.replace(self.view, b"")

    def new_stack(self) -> Stack:
        """The last stack that the rank has dumped since the previous call."""
        dumps = re.split(r"(?m)^Stack ", self.new_lines(".stacks").decode())
        return parse_stack(dumps[-1])

    def read_writes(self) -> None:
        """Call it at the end. The stack of each write lies between its offset and the next one."""
        writes = list(map(json.loads, self.new_lines(".writes").splitlines()))
        if not writes:
            return
        dumps = self.stem.with_suffix(".stacks").read_bytes()
        offsets = [*sorted({write["stack_offset"] for write in writes}), len(dumps)]
        ends = dict(zip(offsets, offsets[1:]))
        rank = self.rank
        by_event = {"write": rank.writes, "empty": rank.emptied, "refused": rank.refused}
        for write in writes:
            start = write["stack_offset"]
            text = dumps[start : ends[start]].replace(self.view, b"").decode()
            first_dump = "".join(re.split(r"(?m)^Stack ", text)[:2])
            by_event[write["event"]].setdefault(Path(write["path"]), parse_stack(first_dump))

    def status(self) -> dict[str, Any]:
        try:
            return json.loads(self.stem.with_suffix(".status").read_bytes())
        except (FileNotFoundError, ValueError):  # there is none yet, or it is being overwritten
            return {}

    def read(self) -> None:
        for line in self.new_lines(".jsonl").splitlines():
            self.take(json.loads(line))

    def take(self, facts: dict[str, Any]) -> None:
        rank, event = self.rank, facts["event"]
        if event == "step":
            self.take_step(facts)
        elif event == "layout":
            tensors = [Tensor(*each) for each in facts["tensors"]]
            places = {tensor.key: place for place, tensor in enumerate(tensors)}
            layout = Layout(tensors, places, facts["members"], facts["stack"])
            self.layouts[facts["optimizer"]] = layout
        elif event == "source":
            rank.sources[facts["source"]] = Source(facts["width"], facts["stack"])
        elif event == "join":
            rank.joins += 1
            self.turns.clear()
        elif event == "sent":
            rank.sent.pop(facts["name"], None)  # so that the latest is the last
            rank.sent[facts["name"]] = facts["stack"]
        elif event == "start":
            rank.process = facts["process"]
        elif event == "threads":
            rank.horovods_threads.update(facts["ids"])
        elif event == "warns-of-stalls":
            rank.warns_of_stalls = True
        elif event == "sleep":
            rank.sleeps_until = facts["until"]
        elif event == "local-batch-norm":
            rank.local_batch_norms.append(facts["layer"])
        elif event == "shard":
            rank.shards.append(facts["name"])
        elif event == "blind":
            rank.blind[facts["what"]] = facts["why"]
        elif event == "enough":
            rank.has_enough = True
        elif event == "end":
            rank.has_ended = True
        elif event == "crash":
            rank.crash = facts["traceback"]

    def take_step(self, facts: dict[str, Any]) -> None:
        rank, optimizer = self.rank, facts["optimizer"]
        rank.steps = facts["number"]
        self.turns[optimizer] += 1
        turn = rank.joins, self.turns[optimizer]
        rank.optimizers.setdefault(optimizer, {})[turn] = Step(
            facts["number"],
            self.layouts[optimizer],
            before=base64.b64decode(facts["before"]),
            after=base64.b64decode(facts["after"]),
            gradients=base64.b64decode(facts["gradients"]),
            state=base64.b64decode(facts["state"]),
            rates=facts["rates"],
        )
        for source, samples in facts["samples"].items():
            rank.batches.setdefault(source, []).append(base64.b64decode(samples))
