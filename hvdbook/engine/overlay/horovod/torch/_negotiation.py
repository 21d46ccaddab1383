"""The counts with which the ranks agree on which gradients to reduce.

Every entry is a count that is summed over the ranks. So a rank that has joined, and sends zeros,
has no say.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

OUT_OF_STEP = (
    "The ranks are out of step: some have called optimizer.step(), and others have run another "
    "backward pass or skipped the step. Give backward_passes_per_step the most passes that a rank "
    "runs for a step. If you clip or change gradients, do so on all ranks. For gradients on one "
    "rank alone, use torch.autograd.grad()."
)
EDITED_EARLY = (
    "Gradients were changed before they were averaged, as by clipping or by a GradScaler. A rank "
    "had run fewer than backward_passes_per_step passes, or was waiting in another collective. "
    "After a step's last pass, call optimizer.synchronize() on all ranks, and then change them."
)
SWAPPED = (
    "torch.utils.swap_tensors has taken Horovod's hooks from parameters, as it does in to() and "
    "load_state_dict() if PyTorch is set to swap. Call optimizer.zero_grad() after such a call."
)
EDITED_APART = (
    "Some ranks have changed their gradients, as by clipping, while others were still running "
    "backward passes for this step. Call optimizer.synchronize() on all ranks before the change."
)
MIXED_UP = (
    "Several optimizers have parameters of the same names and shapes, and the ranks seem to be "
    "using different ones. Name them apart, as in model.named_parameters(prefix='first')."
)


class OfTheRank(NamedTuple):
    ranks: int
    planned: int  # it has a plan from an earlier negotiation
    stale: int  # there was a deadlock, so other ranks may have sent theirs long ago
    final: int  # it has reached step() or synchronize()
    unfinished: int  # it may run another backward pass before its step
    later: int  # this is not its first reduction since its last step
    saw_averages: int  # its script has had the last reduction's results, and could change them
    edited_early: int  # its script has changed gradients that were still its own
    keeps_gradients: int  # its script holds on to old ones
    swapped: int  # it has gradients that no hook has seen


class OfAParameter(NamedTuple):
    wanted: int  # it has a gradient that is not yet averaged
    edited: int  # the script has changed the average that this step has given it
    sent: int
    bucket: int  # the number of the bucket that it was sent in
    spoiled: int
    dense: int
    sparse: int
    sparse_dims: int
    arrival: int
    channels_last: int

    @property
    def is_sparse(self) -> bool:
        return self.sparse > 0 and self.dense == 0

    @property
    def sparse_dim(self) -> int:
        return self.sparse_dims // self.sparse


class Compared(NamedTuple):
    """Numbers that should be the same on all ranks."""

    twins: int  # optimizers with the same names and shapes that are older than this one
    averages: int  # a digest of them as they are now, or 0 from a rank that has not seen them


class Outcome(NamedTuple):
    head: OfTheRank
    rows: list[OfAParameter]
    moments: dict[str, list[tuple[int, int]]]  # of each compared digit, its sum and sum of squares

    def is_the_same(self, field: str, among: int) -> bool:
        """Numbers are all equal exactly when their variance is zero."""
        return all(squares * among == total**2 for total, squares in self.moments[field])

    @property
    def is_of_one_optimizer(self) -> bool:
        return self.is_the_same("twins", among=self.head.ranks)

    def check(self) -> None:
        """All ranks have the same outcome, and so all raise."""
        head = self.head
        if head.swapped:
            raise RuntimeError(SWAPPED)
        if head.edited_early:
            raise RuntimeError(EDITED_EARLY)
        if head.later not in (0, head.ranks):
            raise RuntimeError(OUT_OF_STEP)
        if head.final < head.ranks and any(row.edited for row in self.rows):
            raise RuntimeError(EDITED_APART)
        if not self.is_of_one_optimizer:
            raise RuntimeError(MIXED_UP)


DIGITS = 8  # hexadecimal: a digit's square, summed over 70,000 ranks, is still exact in float32
REMEMBERED = 16  # most steps of an optimizer have the same counts as the step before


def length(parameters: int) -> int:
    compared = 2 * DIGITS * len(Compared._fields)
    return len(OfTheRank._fields) + compared + parameters * len(OfAParameter._fields)


@functools.lru_cache(REMEMBERED)
def pack(
    head: OfTheRank, compared: Compared, rows: tuple[OfAParameter, ...], device: torch.device
) -> torch.Tensor:
    digits = [int(digit, 16) for number in compared for digit in f"{number:0{DIGITS}x}"]
    moments = [moment for digit in digits for moment in (digit, digit**2)]
    counts = [int(number) for row in (head, moments, *rows) for number in row]
    return torch.tensor(counts, dtype=torch.float32, device=device)


def unpack(sums: torch.Tensor) -> Outcome:
    return outcome_of(tuple(sums.tolist()))


@functools.lru_cache(REMEMBERED)
def outcome_of(sums: tuple[float, ...]) -> Outcome:
    numbers = map(int, sums)
    head = OfTheRank(*[next(numbers) for _ in OfTheRank._fields])
    moments = {
        field: [(next(numbers), next(numbers)) for _ in range(DIGITS)] for field in Compared._fields
    }
    rest, width = list(numbers), len(OfAParameter._fields)
    rows = [OfAParameter(*rest[start : start + width]) for start in range(0, len(rest), width)]
    return Outcome(head, rows, moments)
