"""What is known of one rank. reader.py fills it in."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdbook.check.places import Stack

DIGEST = struct.Struct("4d")  # a random projection of a tensor, which roughly preserves distances
Digest = tuple[float, ...]
SAMPLE_BYTES = 8


class Tensor(NamedTuple):
    key: str  # the same on all ranks
    name: str
    is_trained: bool
    is_spare: bool = False  # in a copy of a model that has not been called, such as an EMA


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


class Library(NamedTuple):
    name: str
    version: str
    is_ours: bool


class Fitted(NamedTuple):
    """Preprocessing that was learnt from data."""

    kind: str  # "vocabulary", "statistics", or "table" for data that is standardised already
    values: Any
    stack: Stack
    kept: Any = None  # a Keras layer's values after the broadcast


class Validation(NamedTuple):
    """A stretch in which a model was called, and not trained."""

    step: int
    width: int
    samples: frozenset[int]
    origin: str  # "loader", "shard" for a loader that is known to be sharded, or empty
    is_combined: bool  # whether a reduction or a gather has followed
    stack: Stack


class Noise(NamedTuple):
    step: int
    rows: int
    digest: str
    stack: Stack


class Gradient(NamedTuple):
    """Of one optimizer's step, in the comparison with one process."""

    sketches: dict[str, tuple[float, ...]]
    names: dict[str, str]
    algorithm: str
    rate: float
    stack: Stack
    loaders: int  # that the script trains on
    is_pinned: bool  # whether the weights were those that both runs use
    is_replayed: bool = False  # whether the step had exactly the planned batches
    lag: int = 0  # the steps by which the script reads ahead
    settings: Mapping[str, float] = {}  # of the optimizer, such as its momentum
    inputs: Mapping[str, Sequence[int]] = {}  # the digests of the samples, for each source


Moment = tuple[int, int]  # the steps so far, and the collectives since the last one


@dataclass
class Access:
    """One rank's reads of a file, or its writes."""

    stack: Stack  # of the first
    moments: set[Moment] = field(default_factory=set)


Turn = tuple[int, int]  # the joins so far, and the optimizer's steps since the last one


@dataclass
class Rank:
    number: int
    process: int | None = None
    steps: int = 0
    optimizers: dict[str, dict[Turn, Step]] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    batches: dict[str, list[bytes]] = field(default_factory=dict)  # a digest of each sample
    planned: list[bytes] = field(default_factory=list)  # the batches of an epoch, read ahead
    validations: list[Validation] = field(default_factory=list)
    fitted: dict[str, Fitted] = field(default_factory=dict)
    gradients: dict[tuple[int, int], Gradient] = field(default_factory=dict)  # by step, optimizer
    labels: list[list[int]] = field(default_factory=list)
    noise: list[Noise] = field(default_factory=list)
    reads: dict[Path, Access] = field(default_factory=dict)
    writes: dict[Path, Access] = field(default_factory=dict)
    emptied: dict[Path, Access] = field(default_factory=dict)
    renamed: dict[Path, Access] = field(default_factory=dict)  # by the new name
    refused: dict[Path, Access] = field(default_factory=dict)  # the changes that it was denied
    joins: int = 0
    sent: dict[str, Stack] = field(default_factory=dict)  # collectives that no call waits for
    horovods_threads: set[str] = field(default_factory=set)
    library: Library | None = None
    traits: set[str] = field(default_factory=set)  # see reader.TRAITS
    session: Stack = ()  # where it has built a training step for TensorFlow 1
    sleeps_until: float = 0
    native_batch_norms: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)  # tensors that are meant to differ by rank
    blind: dict[str, str] = field(default_factory=dict)  # what was not seen, and why
    has_enough: bool = False
    has_ended: bool = False
    crash: str | None = None  # its traceback, or its message
