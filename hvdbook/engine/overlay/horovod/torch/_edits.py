"""What a script has done to its gradients between backward() and the step.

Clipping the averages changes them in the same way on all ranks, and nothing more is sent. Adding
a rank's own gradient to them makes them differ, and they are averaged again.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field

import torch
from horovod.torch import _stamps, mpi_ops
from horovod.torch._negotiation import OfAParameter, Outcome
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot

EDITED_DIFFERENTLY = (
    "The ranks have changed their gradients in different ways after backward(). With op=hvd.Sum, "
    "or while a rank has run no backward pass, Horovod cannot tell what to add up. Put each rank's "
    "own terms into its loss."
)
ROUNDING = 1e-3  # by so much, the same clipping may differ between two kinds of processor


@dataclass
class Edits:
    early: bool = False  # to a gradient that was still this rank's own
    of_averages: set[Slot] = field(default_factory=set)


def find(slots: list[Slot]) -> Edits:
    sealed = {slot: slot.stamp for slot in slots if slot.stamp and slot.stamp.is_sealed}
    same_version = [stamp for slot, stamp in sealed.items() if stamp.matches(slot.parameter.grad)]
    unchanged = _stamps.unchanged(same_version)
    edits = Edits()
    for slot, stamp in sealed.items():
        if stamp in unchanged:
            continue
        if not slot.local:
            edits.of_averages.add(slot)
        elif slot.dense_gradient().any():  # it may throw its own gradient away
            edits.early = True
    return edits


def digest(slots: list[Slot]) -> int:
    """Of the gradients that the script has had, as they are now."""
    gradients = [slot.parameter.grad for slot in slots if slot.stamp and slot.stamp.is_sealed]
    present = [gradient for gradient in gradients if gradient is not None]
    checksums = _stamps.as_bits([_stamps.checksum(gradient) for gradient in present])
    exact = _stamps.as_bits([_stamps.sum_of_bits(gradient) for gradient in present])
    missing = [gradient is None for gradient in gradients]
    return zlib.crc32(repr([checksums, exact, missing]).encode())


def note_before_a_further_pass(slot: Slot) -> None:
    """The pass is about to add to this rank's own gradient, which would hide a change."""
    gradient = slot.parameter.grad
    if slot.local and slot.local.checksum is not None and gradient is not None:
        slot.between_passes += [slot.local.checksum, _stamps.checksum(gradient)]


def happened_between_passes(slots: list[Slot]) -> bool:
    bits = _stamps.as_bits([checksum for slot in slots for checksum in slot.between_passes])
    thrown_away = 0
    return any(after not in (before, thrown_away) for before, after in zip(bits[::2], bits[1::2]))


def reconcile(
    rows: dict[Slot, OfAParameter], outcome: Outcome, saw_averages: bool, settings: Settings
) -> dict[Slot, torch.Tensor | None]:
    """The new gradients for edited averages: their mean over the ranks that have seen them."""
    head, members = outcome.head, settings.process_set
    same_edits = outcome.is_the_same("averages", among=head.saw_averages)
    if not rows or (same_edits and head.saw_averages == head.ranks):
        return {}

    waiting_ranks = head.ranks - head.saw_averages
    kept = [slot for slot, row in rows.items() if row.dense + row.sparse > waiting_ranks]
    handles = {}
    for slot in kept:
        gradient = slot.dense_gradient()
        share = gradient / head.saw_averages if saw_averages else torch.zeros_like(gradient)
        handles[slot] = mpi_ops.allreduce_async_(
            share, name=slot.name, op=mpi_ops.Sum, process_set=members
        )
    means = {slot: mpi_ops.synchronize(handle) for slot, handle in handles.items()}

    the_mean_is_right = settings.op == mpi_ops.Average and head.saw_averages == members.size()
    if means and not (same_edits or the_mean_is_right):
        check_that_only_rounding_differs(means, saw_averages, settings)
    return {slot: means.get(slot) for slot in rows}


def check_that_only_rounding_differs(
    means: dict[Slot, torch.Tensor], saw_averages: bool, settings: Settings
) -> None:
    apart = [
        (slot.dense_gradient() - mean).norm() > ROUNDING * mean.norm()
        for slot, mean in means.items()
    ]
    mine = torch.stack(apart).any() & saw_averages
    if mpi_ops.allreduce_(mine, name="edits", op=mpi_ops.Sum, process_set=settings.process_set):
        raise RuntimeError(EDITED_DIFFERENTLY)
