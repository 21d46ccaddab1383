"""A small model's gradients behind the negotiation's counts, so that a step takes one allreduce.

In shared memory, a small allreduce costs far less than the Python that starts it and the wake-ups
that end it. Every rank sends every gradient, with zeros for one that it lacks.
"""

from __future__ import annotations

import torch
from horovod.torch import mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot
from horovod.torch.compression import Compression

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
    dtype = slots[0].gradient_dtype
    return (
        is_plain_average
        and dtype in EXACT_FOR_COUNTS
        and all(slot.parameter.is_cpu and slot.gradient_dtype == dtype for slot in slots)
        and sum(parameter.numel() for parameter in parameters) * dtype.itemsize <= MOST_BYTES
    )


class FlatBucket:
    def __init__(self, counts: list[int], slots: list[Slot]) -> None:
        self.slots = slots
        self.lengths = [len(counts), *(slot.parameter.numel() for slot in slots)]
        gradients = [slot.dense_gradient().reshape(-1) for slot in slots]
        self.tensor = torch.cat([gradients[0].new_tensor(counts), *gradients])  # summed in place

    def counts(self) -> torch.Tensor:
        return self.tensor[: self.lengths[0]]

    def averages(self, ranks: int) -> dict[Slot, torch.Tensor]:
        _, *averages = (self.tensor * (1 / ranks)).split(self.lengths)
        return {slot: each.view_as(slot.parameter) for slot, each in zip(self.slots, averages)}
