"""What one rank reports, and the files that it reports in. hvdbook/check/records.py reads them.

rank-N.jsonl    events, a line each
rank-N.status   how far the rank has come and what it is waiting for, overwritten in place
rank-N.stacks   the main thread's stack, each time that SIGURG asks for it
process-PID     a link to the rank's number, for the sandbox
"""

from __future__ import annotations

import base64
import contextlib
import faulthandler
import fcntl
import json
import operator
import os
import signal
import sys
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdbook.check.in_env.observer.shards import Shards
from hvdbook.check.in_env.observer.validation import Validation
from hvdbook.check.in_env.sandbox.syscalls import UNWATCHED_DESCRIPTORS

STATUS_BYTES = 1024
MOST_SAMPLES = 200_000  # of one input. It bounds the memory of the judge
SAMPLE_BYTES = 8
DIGEST_BYTES = 32  # of a tensor: four doubles
STEPS_WITH_STATE = 2  # the optimizer's state is compared at the start, and after the first step

# What the observer may fail to see.
STEPS = "an optimizer's steps"
INPUTS = "a model's inputs"
VARIABLES = "the script's variables"


class Tensor(NamedTuple):
    key: str  # the same on all ranks, which a name need not be
    name: str
    is_trained: bool  # by this optimizer
    is_spare: bool = False  # in a copy of a model that has not been called, such as an EMA


class Samples(NamedTuple):
    digests: bytes
    width: int = 0  # the numbers in one, by which the judge chooses among several inputs


@dataclass
class Step:
    """One step of one optimizer. The bytes are digests, in the order of the tensors."""

    optimizer: str
    tensors: list[Tensor]  # the trained ones first
    stack: list
    members: list[int] | None = None  # the ranks of its process set
    before: bytes = b""  # of all tensors
    after: bytes = b""  # of the trained ones
    gradients: bytes = b""  # as the optimizer used them, so after any averaging
    state: bytes = b""
    rates: list[float] = field(default_factory=list)
    # For the comparison with one process. A step without an optimizer has none of these.
    algorithm: str = ""
    settings: dict[str, float] = field(default_factory=dict)
    live: list = field(default_factory=list)  # the framework's own tensors
    read_gradients: Callable[[], Iterable] | None = None


def stack() -> list[tuple[str, int, str]]:
    """File, line and function of each caller, innermost first."""
    frames = []
    frame: Any = sys._getframe(1)
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def as_text(digests: bytes) -> str:
    return base64.b64encode(digests).decode()


class Recorder:
    def __init__(self, folder: Path, rank: int, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.rank = rank
        self.settings = settings
        self.ranks = settings["ranks"]
        self.most_steps = settings["steps"]
        self.process = os.getpid()
        self.events = self.open_file("jsonl", os.O_APPEND)
        self.status = self.open_file("status")
        faulthandler.register(signal.SIGURG, self.open_file("stacks", os.O_APPEND), False)
        (folder / f"process-{self.process}").symlink_to(str(rank))

        self.waits = 0
        self.collectives = 0  # since the last step
        self.waited_at: tuple[int, int] | None = None  # when it last slept, or took a lock
        self.number = 0  # of the step, in which several optimizers may take their turns
        self.stepped: set[str] = set()  # the optimizers that have had their turn in it
        self.steps_of: Counter[str] = Counter()
        self.layouts: dict[str, list[Tensor]] = {}
        self.samples: dict[str, list[bytes]] = {}  # of each input, since the last step
        self.samples_of: Counter[str] = Counter()
        self.has_an_optimizer = False
        self.last_weights: dict[str, Step] = {}
        self.said: set[tuple] = set()
        self.local_variables: dict[int, Any] = {}  # which the script keeps from Horovod on purpose
        self.shards = Shards()
        self.validation = Validation(self)
        self.listeners: list[Callable[[Step], None]] = []
        self.emit("start", process=self.process)

    def open_file(self, suffix: str, flags: int = 0) -> int:
        path = self.folder / f"rank-{self.rank}.{suffix}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, UNWATCHED_DESCRIPTORS)

    @property
    def is_the_rank(self) -> bool:
        """False in the data loader's workers, which inherit the hooks."""
        return os.getpid() == self.process

    def emit(self, event: str, **facts: Any) -> None:
        if self.is_the_rank:
            os.write(self.events, json.dumps({"event": event, **facts}).encode() + b"\n")

    def emit_once(self, event: str, **facts: Any) -> None:
        if self.is_news(event, repr(facts)):
            self.emit(event, **facts)

    def is_news(self, *subject: object) -> bool:
        known = subject in self.said
        self.said.add(subject)
        return not known

    @contextlib.contextmanager
    def carefully(self, what: str) -> Iterator[None]:
        """Keeps our failures from looking like the script's. The report says what was missed."""
        try:
            yield
        except Exception as error:
            if self.is_news("blind", what):
                self.emit("blind", what=what, why=f"{type(error).__name__}: {error}"[:300])

    # ---- Steps ----

    def add_samples(self, source: str, samples: Samples, callers: Sequence) -> None:
        if self.is_news("source", source):
            self.emit("source", source=source, width=samples.width, stack=callers)
        batches = self.samples.setdefault(source, [])
        if samples.digests not in batches:  # a closure, say, passes one batch several times
            batches.append(samples.digests)

    def add_inputs(self, model: str, inputs: dict[int, Samples], callers: Sequence) -> None:
        self.validation.end()
        for place, samples in inputs.items():
            self.add_samples(f"{model}/{place}", samples, callers)

    def take_samples(self) -> dict[str, str]:
        taken = {}
        samples, self.samples = self.samples, {}  # a loader's thread may add more meanwhile
        for source, batches in list(samples.items()):
            digests = b"".join(batches)
            if self.samples_of[source] < MOST_SAMPLES:
                taken[source] = as_text(digests)
            self.samples_of[source] += len(digests) // SAMPLE_BYTES
        return taken

    def wants_state(self, optimizer: str) -> bool:
        return self.steps_of[optimizer] < STEPS_WITH_STATE

    def add_step(self, step: Step) -> None:
        if step.optimizer in self.stepped or not self.stepped:
            self.number += 1
            self.stepped.clear()
        self.stepped.add(step.optimizer)
        self.steps_of[step.optimizer] += 1
        self.collectives = 0
        self.set_status()
        for listener in self.listeners:
            listener(step)

        if self.layouts.get(step.optimizer) != step.tensors:
            self.layouts[step.optimizer] = step.tensors
            facts = {"tensors": step.tensors, "members": step.members, "stack": step.stack}
            self.emit("layout", optimizer=step.optimizer, **facts)
        self.emit(
            "step",
            optimizer=step.optimizer,
            number=self.number,
            before=as_text(step.before),
            after=as_text(step.after),
            gradients=as_text(step.gradients),
            state=as_text(step.state),
            rates=step.rates,
            samples=self.take_samples(),
        )
        if self.number >= self.most_steps:
            self.emit("enough")
            threading.Event().wait()  # until the job is stopped, so all checks see the same steps

    def add_weights(self, step: Step) -> None:
        """For a script with no optimizer. Its step is whatever changes a model between calls."""
        earlier = self.last_weights.get(step.optimizer)
        self.last_weights[step.optimizer] = step
        if earlier is None or earlier.tensors != step.tensors:
            return
        trained = DIGEST_BYTES * sum(tensor.is_trained for tensor in step.tensors)
        if step.before[:trained] != earlier.before[:trained]:
            old, new = array("d", earlier.before[:trained]), array("d", step.before[:trained])
            earlier.after = new.tobytes()
            earlier.gradients = array("d", map(operator.sub, old, new)).tobytes()
            self.add_step(earlier)

    def note_an_optimizer(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A wrapper for an optimizer's __init__."""
        self.has_an_optimizer = True
        original(*args, **kwargs)

    # ---- Waiting ----

    @property
    def moment(self) -> tuple[int, int]:
        """Nothing orders what two ranks do at the same moment, as no collective lies between."""
        return self.number, self.collectives

    def note_collective(self, kind: str) -> None:
        self.collectives += 1
        self.set_status()
        if "reduce" in kind or "gather" in kind:
            self.validation.is_combined = True

    def set_status(self, **status: Any) -> None:
        if self.is_the_rank:
            text = json.dumps({"waits": self.waits, "moment": self.moment, **status})
            os.pwrite(self.status, text.encode().ljust(STATUS_BYTES), 0)

    @contextlib.contextmanager
    def waiting_in(self, collective: str) -> Iterator[None]:
        self.waits += 1
        self.set_status(collective=collective[:100])
        try:
            yield
        finally:
            self.set_status()

    def wait_for_the_others(self, place: str) -> None:
        """If this rank left, a collective that another still waits in would die without a name."""
        if not self.is_the_rank:
            return
        marks = [self.folder / f"rank-{rank}.done" for rank in range(self.ranks)]
        marks[self.rank].touch()
        self.set_status(done=place)
        while not all(mark.exists() for mark in marks):
            time.sleep(0.05)
        self.set_status()
