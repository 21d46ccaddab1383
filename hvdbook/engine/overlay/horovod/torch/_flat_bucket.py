"""Gradients that are copied into one buffer, and summed there in place.

The buffer is kept from step to step. The gradients then borrow their places in it, so that the
averages need not be copied back.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from horovod.torch import _collectives, _transfers, mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot, count_users
from horovod.torch._stamps import ROW, Snapshot
from horovod.torch._transfers import Bucket, Transfer
from horovod.torch._wire import Reduction
from horovod.torch.compression import Compression
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def can_hold(slot: Slot, settings: Settings) -> bool:
    """A compression of the user's own expects one gradient at a time."""
    return (
        slot.gradient_dtype in DTYPES
        and settings.op in (mpi_ops.Average, mpi_ops.Sum)
        and settings.compression in (Compression.none, Compression.fp16)
        and settings.gradient_predivide_factor == 1.0
    )


def padded(length: int) -> int:
    """Each gradient starts a new row of the buffer."""
    return length + -length % ROW


def in_the_layout_of(slot: Slot, numbers: Tensor) -> Tensor:
    parameter = slot.parameter
    if slot.is_channels_last:
        view = numbers.view(parameter.movedim(1, -1).shape).movedim(-1, 1)
    else:
        view = numbers.view(parameter.shape)
    if view.stride() == parameter.stride():
        return view
    # They may differ only where a side is 1, as in a 1 x 1 convolution.
    strides = zip(parameter.shape, parameter.stride(), view.stride())
    if all(size == 1 or first == second for size, first, second in strides):
        return view.as_strided(parameter.shape, parameter.stride())
    return view


class Buffer:
    """A header, and then a place for each slot."""

    def __init__(self, tensor: Tensor, slots: Sequence[Slot], header: int) -> None:
        self.tensor = tensor
        self.header = tensor[:header]
        body = tensor[padded(header) :]
        lengths = [slot.parameter.numel() for slot in slots]
        starts = [0, *itertools.accumulate(map(padded, lengths))]
        self.places = {
            slot: in_the_layout_of(slot, body[start : start + length])
            for slot, start, length in zip(slots, starts, lengths)
        }
        self.rows = body[: starts[-1]].view(-1, ROW)
        self.first_rows = [start // ROW for start in starts]
        del body
        self.own_users = count_users(tensor)

    def is_borrowed(self) -> bool:
        return count_users(self.tensor) > self.own_users

    def holds_a_current_gradient(self) -> bool:
        gradients = [(slot.parameter.grad, place) for slot, place in self.places.items()]
        return any(
            gradient is not None and not gradient.is_sparse and gradient.is_set_to(place)
            for gradient, place in gradients
        )

    def seal(self) -> None:
        """One snapshot serves all the averages that lie here."""
        snapshot = None
        for index, (slot, place) in enumerate(self.places.items()):
            stamp = slot.averaged
            if stamp and stamp.borrowed is place and not stamp.is_sealed:
                snapshot = snapshot or Snapshot(self.rows, self.first_rows)
                stamp.part = snapshot, index


class FlatBucket(Bucket):
    def __init__(self, slots: Sequence[Slot], settings: Settings) -> None:
        super().__init__(slots, settings)
        self.buffer: Buffer | None = None
        # Dividing first costs nothing here, and keeps a sum in float16 from overflowing.
        self.share = 1 / settings.process_set.size() if settings.op == mpi_ops.Average else 1
        self.reduction = Reduction(mpi_ops.Sum, 1, 1, settings.process_set, keeps_bfloat16=True)

    @property
    def name(self) -> str:
        """The core does not fuse an allreduce whose name starts like this."""
        first, *others = self.slots
        return f"gradients.{first.name}" + (f"+{len(others)}" if others else "")

    def new_buffer(self) -> Buffer:
        first = self.slots[0]
        is_compressed = self.settings.compression is Compression.fp16
        dtype = torch.float16 if is_compressed else first.gradient_dtype
        length = sum(padded(slot.parameter.numel()) for slot in self.slots)
        return Buffer(first.parameter.new_zeros(length, dtype=dtype), self.slots, header=0)

    def free_buffer(self) -> Buffer:
        """Never one that a gradient still uses, as the script must see that one unchanged."""
        if self.buffer and self.buffer.is_borrowed():
            if not self.buffer.holds_a_current_gradient():
                self.slots[0].is_kept = True
            self.buffer = None
        if self.buffer is None:
            with torch.inference_mode(False), torch.no_grad():
                self.buffer = self.new_buffer()
        return self.buffer

    def fill(self) -> Buffer:
        buffer = self.free_buffer()
        self.wait_for_other_streams()
        for slot, place in buffer.places.items():
            gradient = _transfers.own_part(slot, self.settings).dense_gradient()
            torch.mul(gradient, self.share, out=place)
        return buffer

    def start_sum(self, buffer: Buffer) -> int:
        return _collectives.allreduce(buffer.tensor, self.name, self.reduction, in_place=True)

    def start(self, may_overwrite: bool = False) -> Transfer:
        buffer = self.fill()
        handle = self.start_sum(buffer)

        def finish() -> dict[Slot, Tensor]:
            mpi_ops.synchronize(handle)
            return buffer.places

        return finish

    def seal(self) -> None:
        if self.buffer:
            self.buffer.seal()
