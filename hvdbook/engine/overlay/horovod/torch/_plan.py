"""Which gradients travel together.

A plan comes from a negotiation, so all ranks have the same one. It follows the order in which the
backward pass made the gradients, and is kept until a gradient turns up that it does not know.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from horovod.common.util import split_list
from horovod.torch import _flat_bucket, _negotiation, _transfers, mpi_ops
from horovod.torch._flat_bucket import Buffer, FlatBucket, padded
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot
from horovod.torch._transfers import Bucket
from horovod.torch.compression import Compression

BUCKET_BYTES = 8 << 20
SMALL_MODEL = 1 << 19  # up to so many numbers, all gradients travel with the negotiation
ROOM_IN_A_LARGE_MODEL = 1 << 16  # little, as a step that clips has a second negotiation


class LastBucket(FlatBucket):
    """The negotiation's counts, and behind them the gradients that come last.

    Ranks negotiate whatever state they are in. So its name, type and length depend on the
    parameters alone, and only its content depends on the plan.
    """

    def __init__(
        self, all_slots: list[Slot], by_arrival: list[Slot], settings: Settings, label: str
    ) -> None:
        self.label = label
        self.device = all_slots[0].parameter.device  # a rank that has joined makes its zeros there
        is_double = all_slots[0].gradient_dtype == torch.float64
        self.dtype = torch.float64 if is_double else torch.float32  # both can count exactly
        self.header = _negotiation.length(len(all_slots))
        self.settings = settings
        self.room = sum(padded(slot.parameter.numel()) for slot in filter(self.takes, all_slots))
        if self.room > SMALL_MODEL:
            self.room = ROOM_IN_A_LARGE_MODEL if settings.groups is None else 0
        super().__init__(self.last_that_fit(by_arrival), settings)

    def takes(self, slot: Slot) -> bool:
        settings = self.settings
        is_plain = settings.op == mpi_ops.Average and settings.compression is Compression.none
        is_alike = slot.kind == (self.device, self.dtype)
        return is_plain and is_alike and _flat_bucket.can_hold(slot, settings)

    def last_that_fit(self, by_arrival: list[Slot]) -> list[Slot]:
        fitting, left = [], self.room
        for slot in filter(self.takes, reversed(by_arrival)):
            length = padded(slot.parameter.numel())
            if length <= left:
                fitting.append(slot)
                left -= length
        return fitting

    @property
    def name(self) -> str:
        return self.label

    def new_buffer(self) -> Buffer:
        zeros = torch.zeros(padded(self.header) + self.room, dtype=self.dtype, device=self.device)
        return Buffer(zeros, self.slots, self.header)


class Plan:
    def __init__(
        self, all_slots: list[Slot], by_arrival: list[Slot], settings: Settings, label: str
    ) -> None:
        self.all_slots = all_slots
        self.slots = set(by_arrival)
        self.settings = settings
        self.outline = outline_of(all_slots)
        self.in_shared_memory = _transfers.goes_by_shared_memory(all_slots[0], settings)
        self.last = LastBucket(all_slots, by_arrival, settings, label)
        last = set(self.last.slots)
        groups = self.groups_of([slot for slot in by_arrival if slot not in last])
        self.buckets = [self.new_bucket(group) for group in groups]
        self.number_of = {slot: number for number, group in enumerate(groups) for slot in group}

    def fits_the_parameters(self) -> bool:
        """They may have moved to another device, or have got another type or shape."""
        return self.outline == outline_of(self.all_slots)

    def is_flat(self, slot: Slot) -> bool:
        """Shared memory reads and writes the gradients where they are."""
        return _flat_bucket.can_hold(slot, self.settings) and not self.in_shared_memory

    def new_bucket(self, slots: Sequence[Slot]) -> Bucket:
        return (FlatBucket if self.is_flat(slots[0]) else Bucket)(slots, self.settings)

    def groups_of(self, slots: list[Slot]) -> list[list[Slot]]:
        by_kind: dict[tuple, list[Slot]] = {}
        for slot in slots:
            by_kind.setdefault(slot.kind, []).append(slot)
        return [group for alike in by_kind.values() for group in self.split(alike) if group]

    def split(self, slots: list[Slot]) -> list[list[Slot]]:
        groups = self.settings.groups
        if isinstance(groups, list):
            left = {slot.parameter: slot for slot in slots}
            chosen = [[left.pop(each) for each in group if each in left] for group in groups]
            return chosen + [[slot] for slot in left.values()]
        if groups is not None:
            return split_list(slots, groups)
        return by_size(slots) if self.is_flat(slots[0]) else [[slot] for slot in slots]

    def bucket_of(self, slots: list[Slot]) -> Bucket:
        """For what other ranks have sent as one bucket. A rank may have no plan yet."""
        number = self.number_of.get(slots[0])
        return self.new_bucket(slots) if number is None else self.buckets[number]

    def buckets_for(self, wanted: set[Slot]) -> list[Bucket]:
        """Where only a part of a bucket is wanted, that part gets a bucket for this once."""
        if not wanted:
            return []
        found = []
        for bucket in [*self.buckets, self.last]:
            part = [slot for slot in bucket.slots if slot in wanted]
            if part:
                found.append(bucket if part == bucket.slots else self.new_bucket(part))
        return found

    def seal(self) -> None:
        for bucket in [*self.buckets, self.last]:
            bucket.seal()


def outline_of(slots: list[Slot]) -> list[tuple]:
    return [(slot.kind, slot.parameter.shape) for slot in slots]


def by_size(slots: list[Slot]) -> list[list[Slot]]:
    groups: list[list[Slot]] = [[]]
    size = 0
    for slot in slots:
        if size >= BUCKET_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(slot)
        size += slot.parameter.nbytes
    return groups
