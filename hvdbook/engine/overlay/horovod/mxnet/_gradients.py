"""The gradient of each collective, for the sum of the ranks' losses.

Those of allgather and broadcast are divided by the size of the process set, as in Horovod's other
frameworks. The gradient from upstream is each function's last argument.
"""

from __future__ import annotations

import mxnet as mx
from horovod.common.process_sets import ProcessSet
from horovod.mxnet import _names, _wire, mpi_ops
from horovod.mxnet._wire import Reduction
from horovod.mxnet.mpi_ops import Average, Max, Product, Sum
from mxnet.ndarray import NDArray


class Gradient:
    """For one array of one call."""

    def __init__(self, name: str, process_set: ProcessSet) -> None:
        # A name may be used twice in one forward pass, and MXNet runs the gradients in any order.
        self.name = _names.numbered(f"{name}.gradient", process_set)
        self.process_set = process_set

    def reduced(self, array: NDArray, op: int, factor: float = 1.0) -> NDArray:
        result = mpi_ops.allreduce_(
            _wire.packed(array),
            name=self.name,
            op=op,
            postscale_factor=factor,
            process_set=self.process_set,
        )
        result.wait_to_read()  # frees the name, in case the graph is retained
        return result

    def gathered(self, array: NDArray, suffix: str = "") -> NDArray:
        name = self.name + suffix
        return mpi_ops.allgather(_wire.packed(array), name, process_set=self.process_set)

    def of_allreduce(self, reduction: Reduction, upstream: NDArray) -> NDArray:
        return self.reduced(upstream, reduction.op, reduction.prescale * reduction.postscale)

    def of_nonlinear_allreduce(
        self, reduction: Reduction, array: NDArray, upstream: NDArray
    ) -> NDArray:
        """For Min, Max and Product. Ranks that tie each get all of it, as in mx.nd.max."""
        scaled = array * reduction.prescale
        everyones = self.gathered(scaled.reshape(1, -1), ".inputs")
        if reduction.op == Product:
            everyones[self.process_set.rank()] = 1
            slope = everyones.prod(axis=0).reshape(array.shape)
        else:
            extreme = everyones.max(axis=0) if reduction.op == Max else everyones.min(axis=0)
            slope = scaled == extreme.reshape(array.shape)
        return slope * self.of_allreduce(reduction._replace(op=Sum), upstream)

    def of_reducescatter(self, reduction: Reduction, upstream: NDArray) -> NDArray:
        divisor = self.process_set.size() if reduction.op == Average else 1
        return self.gathered(upstream) * (reduction.prescale * reduction.postscale / divisor)

    def of_allgather(self, rows: int, upstream: NDArray) -> NDArray:
        everyones_rows = self.gathered(mx.nd.array([rows], dtype="int64"), ".rows").asnumpy()
        first = int(everyones_rows[: self.process_set.rank()].sum())
        return self.reduced(upstream, Average)[first : first + rows]

    def of_broadcast(self, root_rank: int, upstream: NDArray) -> NDArray:
        mean = self.reduced(upstream, Average)
        return mean if mpi_ops.rank() == root_rank else mean.zeros_like()

    def of_alltoall(self, rows: int, received_splits: list[int], upstream: NDArray) -> NDArray:
        sent = _wire.packed(upstream)
        result, _ = mpi_ops.alltoall(sent, received_splits, self.name, process_set=self.process_set)
        gradient = mx.nd.zeros((rows, *result.shape[1:]), result.context, result.dtype)
        gradient[: len(result)] = result  # the splits may leave out the last rows
        return gradient
