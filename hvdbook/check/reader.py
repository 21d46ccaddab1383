"""Reads what a rank reports, as it arrives. in_env/observer/recorder.py writes it."""

from __future__ import annotations

import base64
import json
import re
from array import array
from collections import Counter
from pathlib import Path
from typing import Any

from hvdbook.check import records
from hvdbook.check.places import Stack, parse_stack
from hvdbook.check.records import Access, Layout, Rank, Source, Step, Tensor

# Events that only say that something has happened.
TRAITS = {
    *("adasum", "inner-gradient", "draws-for-a-batch", "keras-3-optimizer", "loader"),
    *("imitated-batch-norm", "imitated-gpu"),
}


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
        by_event["rename"] = rank.renamed
        for write in writes:
            accesses, path = by_event[write["event"]], Path(write["path"])
            if path not in accesses:
                start = write["stack_offset"]
                text = dumps[start : ends[start]].replace(self.view, b"").decode()
                accesses[path] = Access(parse_stack("".join(re.split(r"(?m)^Stack ", text)[:2])))
            accesses[path].moments.add(tuple(write["moment"]))

    def status(self) -> dict[str, Any]:
        try:
            return json.loads(self.stem.with_suffix(".status").read_bytes())
        except (FileNotFoundError, ValueError):  # there is none yet, or it is being overwritten
            return {}

    def read(self) -> None:
        for line in self.new_lines(".jsonl").splitlines():
            self.take(json.loads(line))

    def take(self, facts: dict[str, Any]) -> None:
        rank, event = self.rank, facts.pop("event")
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
        elif event == "library":
            rank.library = records.Library(**facts)
        elif event in TRAITS:
            rank.traits.add(event)
        elif event == "session":
            rank.session = facts["stack"]
        elif event == "read":
            access = rank.reads.setdefault(Path(facts["path"]), Access(facts["stack"]))
            access.moments.add(tuple(facts["moment"]))
        elif event == "sleep":
            rank.sleeps_until = facts["until"]
        elif event == "native-batch-norm":
            rank.native_batch_norms.append(facts["layer"])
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
        else:
            self.take_data(event, facts)

    def take_data(self, event: str, facts: dict[str, Any]) -> None:
        rank = self.rank
        if event == "preview":
            rank.planned = list(map(base64.b64decode, facts["epoch"]))
        elif event == "validation":
            samples = frozenset(array("q", base64.b64decode(facts.pop("samples"))))
            rank.validations.append(records.Validation(samples=samples, **facts))
        elif event == "fitted":
            name = facts.pop("name")
            rank.fitted[name] = records.Fitted(**facts)
        elif event == "kept":
            rank.fitted[facts["name"]] = rank.fitted[facts["name"]]._replace(kept=facts["values"])
        elif event == "labels":
            rank.labels.append(facts["values"])
        elif event == "noise":
            rank.noise.append(records.Noise(**facts))
        elif event == "gradient":
            self.take_gradient(facts)

    def take_gradient(self, facts: dict[str, Any]) -> None:
        numbers = tuple(array("d", base64.b64decode(facts.pop("sketches"))))
        width = len(numbers) // max(len(facts["names"]), 1)
        sketches = {
            key: numbers[place * width : (place + 1) * width]
            for place, key in enumerate(facts["names"])
        }
        inputs = {
            source: array("q", base64.b64decode(digests))
            for source, digests in facts.pop("inputs").items()
        }
        turn = facts.pop("step"), facts.pop("optimizer")
        self.rank.gradients[turn] = records.Gradient(sketches, inputs=inputs, **facts)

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
