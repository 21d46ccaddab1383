"""The small allreduce in which the ranks agree on which gradients to exchange.

Every entry is a count that is summed over the ranks. So a rank that has joined, and sends zeros,
abstains.
"""

from __future__ import annotations

from typing import NamedTuple

import torch


class OfTheRank(NamedTuple):
    voters: int
    stale: int  # there was a stalemate, so other ranks may have voted long ago
    final: int  # it has reached step() or synchronize()
    unfinished: int  # it may run another backward pass before its step
    later: int  # this is not its first exchange since its last step
    ordinal: int  # which one it is, among optimizers with the same names and shapes
    ordinal_squared: int

    @property
    def in_step(self) -> bool:
        return self.later in (0, self.voters)

    @property
    def same_optimizer(self) -> bool:
        """Numbers are all equal exactly when their variance is zero."""
        return self.ordinal_squared * self.voters == self.ordinal**2


class OfAParameter(NamedTuple):
    wanted: int  # it has a gradient that is not yet averaged
    edited: int  # the script has changed the average that this step has given it
    replaced: int  # with another tensor, which may as well be a new gradient
    sent: int
    spoiled: int
    dense: int
    sparse: int
    sparse_dims: int
    position: int

    @property
    def is_sparse(self) -> bool:
        return self.sparse > 0 and self.dense == 0

    @property
    def sparse_dim(self) -> int:
        return self.sparse_dims // self.sparse


Tally = tuple[OfTheRank, list[OfAParameter]]


def pack(head: OfTheRank, rows: list[OfAParameter]) -> list[int]:
    return [int(number) for row in (head, *rows) for number in row]


def unpack(tally: torch.Tensor) -> Tally:
    numbers = list(map(int, tally.tolist()))
    head_length, row_length = len(OfTheRank._fields), len(OfAParameter._fields)
    starts = range(head_length, len(numbers), row_length)
    rows = [OfAParameter(*numbers[start : start + row_length]) for start in starts]
    return OfTheRank(*numbers[:head_length]), rows
