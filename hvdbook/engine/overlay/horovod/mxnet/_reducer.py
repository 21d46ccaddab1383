"""Replaces gradients with their mean over the ranks.

The mean of equal gradients is that gradient. So it does no harm to average a gradient twice, or
after a backward pass has added to an earlier mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from horovod.common.process_sets import ProcessSet
from horovod.common.util import split_list
from horovod.mxnet import _collectives, _names, _wire, mpi_ops
from horovod.mxnet.compression import Compression
from mxnet.ndarray import NDArray

NO_ROW = -1  # added to each rank's rows, because MXNet has no empty arrays


@dataclass
class Reducer:
    process_set: ProcessSet
    predivide_factor: float
    num_groups: int
    compression: Any = Compression.none
    prefix: str = ""

    @property
    def has_peers(self) -> bool:
        return self.process_set.size() > 1 and self.process_set.included()

    def average(self, indices: Sequence[Any], gradients: Sequence[NDArray]) -> None:
        if not self.has_peers:
            return
        named = [(f"{self.prefix}{i}", each.as_nd_ndarray()) for i, each in zip(indices, gradients)]
        dense = [(name, each) for name, each in named if each.stype == "default"]
        with mx.autograd.pause():
            for number, group in enumerate(self.groups(dense)):
                names, arrays = zip(*group)
                name = f"{names[0]}:{names[-1]}" if self.num_groups > 0 else names[0]
                self.average_dense(name, arrays, priority=-number)
            for name, gradient in named:
                if gradient.stype == "row_sparse":
                    self.average_rows(name, gradient)
                elif gradient.stype == "csr":
                    _collectives.allreduce_(gradient, name=name, process_set=self.process_set)

    def groups(self, named: list[tuple[str, NDArray]]) -> list[list[tuple[str, NDArray]]]:
        if self.num_groups <= 0 or not named:
            return [[each] for each in named]
        return [
            [part[position] for position in positions]
            for part in split_list(named, self.num_groups)
            for positions in _wire.positions_by_type([gradient for _, gradient in part])
        ]

    def average_dense(self, name: str, gradients: Sequence[NDArray], priority: int = 0) -> None:
        with _names.reserved("allreduce", name, self.process_set, gradients[0]):
            sent, contexts = zip(*map(self.compression.compress, gradients))
            mpi_ops.grouped_allreduce_(
                sent,
                op=mpi_ops.Average,
                name=name,
                priority=priority,
                prescale_factor=1 / self.predivide_factor,
                postscale_factor=self.predivide_factor,
                process_set=self.process_set,
            )
            for gradient, mean, context in zip(gradients, sent, contexts):
                restored = self.compression.decompress(mean, context)
                if restored is not gradient:
                    gradient[:] = restored

    def average_rows(self, name: str, gradient: NDArray) -> None:
        """The mean has the rows that any rank has. A lazy update must leave the others alone."""
        own_rows = gradient.indices.asnumpy()
        sent = mx.nd.array(np.append(own_rows, NO_ROW), dtype="int64")
        everyones = mpi_ops.allgather(sent, f"{name}.rows", process_set=self.process_set)
        rows = np.setdiff1d(everyones.asnumpy(), [NO_ROW])
        if not rows.size:
            return
        indices = mx.nd.array(rows, gradient.context, "int64")
        if own_rows.size:
            values = mx.nd.sparse.retain(gradient, indices).data
        else:
            values = mx.nd.zeros((rows.size, *gradient.shape[1:]), gradient.context, gradient.dtype)
        self.average_dense(name, [values])
        mean = mx.nd.sparse.row_sparse_array((values, indices), gradient.shape, gradient.context)
        mean.copyto(gradient)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """A rank whose flags are all set knows the answer, and does not wait for the others."""
        array = mx.nd.array(flags, mx.cpu(), "uint8")
        name = f"{self.prefix}used"
        with _names.reserved("allreduce", name, self.process_set, array):
            mpi_ops.allreduce_(array, op=mpi_ops.Max, name=name, process_set=self.process_set)
        return flags if all(flags) else array.asnumpy().astype(bool).tolist()
