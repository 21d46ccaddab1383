"""A ballot with a small model's gradients behind it, so that a step takes a single allreduce.

In shared memory, a small allreduce costs far less than the Python that starts it and the wake-ups
that end it. Every rank sends every gradient, with zeros for one that it lacks.
"""

from __future__ import annotations

import torch
from horovod.torch import mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot
from horovod.torch.compression import Compression
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

MOST_BYTES = 2 << 20  # above this, the copy costs more than it saves
EXACT_FOR_COUNTS = (torch.float32, torch.float64)


def can_carry(slots: list[Slot], settings: Settings) -> bool:
    """All ranks must give the same answer, so it depends on no gradient."""
    is_plain_average = (
        settings.op == mpi_ops.Average
        and settings.compression is Compression.none
        and settings.gradient_predivide_factor == 1.0
    )
    parameters = [slot.parameter for slot in slots]
    dtype = parameters[0].dtype
    return (
        is_plain_average
        and dtype in EXACT_FOR_COUNTS
        and all(parameter.is_cpu and parameter.dtype == dtype for parameter in parameters)
        and sum(parameter.numel() for parameter in parameters) * dtype.itemsize <= MOST_BYTES
    )


class Parcel:
    def __init__(self, ballot: list[int], slots: list[Slot]) -> None:
        self.slots = slots
        self.counts = slots[0].parameter.new_tensor(ballot)
        gradients = [slot.dense_gradient() for slot in slots]
        self.tensor = _flatten_dense_tensors([self.counts, *gradients])  # to be summed in place

    def tally(self) -> torch.Tensor:
        return self.tensor[: len(self.counts)]

    def averages(self, ranks: int) -> dict[Slot, torch.Tensor]:
        shaped_like = [self.counts, *(slot.parameter for slot in self.slots)]
        _, *averages = _unflatten_dense_tensors(self.tensor * (1 / ranks), shaped_like)
        return dict(zip(self.slots, averages))
