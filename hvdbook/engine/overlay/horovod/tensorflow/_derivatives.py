"""The gradients of the collectives.

Each is the gradient of the sum of all ranks' losses. Those of allgather and broadcast are divided
by the number of ranks, as Horovod documents. Each consists of collectives, so it has a gradient.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from horovod.common.process_sets import _temp_process_set_object
from horovod.tensorflow import _ranks, mpi_ops


class Backward:
    """Sends the collectives that make the gradient of one operation."""

    def __init__(self, operation: Any) -> None:
        self.operation = operation
        self.process_set = _temp_process_set_object(operation.get_attr("process_set_id"))

    def options(self, purpose: str = "gradient") -> dict:
        """Named after the operation, as the ranks may compute their losses in different ways."""
        ignores_scope = self.operation.get_attr("ignore_name_scope")
        forward = getattr(self.operation.outputs[0], "name", "Horovod")  # none if it is eager
        forward = forward.rpartition("/")[2] if ignores_scope else forward
        name = re.sub(r"\W", "_", f"{forward}_{purpose}", flags=re.ASCII)
        return {"name": name, "ignore_name_scope": ignores_scope, "process_set": self.process_set}

    def dense(self, gradients: Sequence[Any]) -> list:
        """An unused output has no gradient, or zeros that may be of another type."""
        return [
            tf.zeros_like(output)
            if each is None
            else tf.cast(tf.convert_to_tensor(each), output.dtype)
            for each, output in zip(gradients, self.operation.outputs)
        ]

    def allreduce(
        self, tensors: list, op: int, purpose: str = "gradient", **factors: float
    ) -> list:
        options = {"op": op, **self.options(purpose), **factors}
        if len(tensors) == 1:
            return [mpi_ops._allreduce(tensors[0], **options)]
        return mpi_ops._grouped_allreduce(tensors, **options)

    def factors(self) -> dict[str, Any]:
        return {
            name: self.operation.get_attr(name) for name in ("prescale_factor", "postscale_factor")
        }


def of_allreduce(operation: Any, gradients: Sequence[Any]) -> list:
    """Min, Max and Product come without factors, which _wire.py applies outside the kernel."""
    backward = Backward(operation)
    gradients = backward.dense(gradients)
    op = operation.get_attr("reduce_op")
    if op == mpi_ops.Adasum:
        raise NotImplementedError(
            "An allreduce with op=hvd.Adasum has no gradient. Put tf.stop_gradient around it."
        )
    if op in (mpi_ops.Sum, mpi_ops.Average):
        return backward.allreduce(gradients, op, **backward.factors())
    totals = backward.allreduce(gradients, mpi_ops.Sum)
    slopes = products_of_the_others(backward) if op == mpi_ops.Product else shares(backward)
    return [total * slope for total, slope in zip(totals, slopes)]


def shares(backward: Backward) -> list:
    """The ranks that hold the extreme share its gradient equally."""
    pairs = list(zip(backward.operation.inputs, backward.operation.outputs))
    holds = [tf.cast(tf.equal(mine, extreme), tf.float64) for mine, extreme in pairs]
    holders = backward.allreduce(holds, mpi_ops.Sum, "holders")
    dtype = pairs[0][1].dtype
    return [tf.cast(mine / count, dtype) for mine, count in zip(holds, holders)]


def products_of_the_others(backward: Backward) -> list:
    """Row r leaves rank r out of the product. Dividing by its factor would fail at zero."""
    size, rank = _ranks.size_of(backward.process_set), _ranks.rank_in(backward.process_set)
    is_mine = tf.equal(tf.range(size), rank)
    rows = [
        tf.where(is_mine, tf.ones((), factor.dtype), factor[..., None])
        for factor in backward.operation.inputs
    ]
    return [each[..., rank] for each in backward.allreduce(rows, mpi_ops.Product, "others")]


def of_broadcast(operation: Any, gradient: Any) -> Any:
    backward = Backward(operation)
    (mean,) = backward.allreduce(backward.dense([gradient]), mpi_ops.Average)
    # Decided as the graph runs, so that no rank's allreduce is optimised away.
    is_root = tf.equal(mpi_ops.rank_op(), operation.get_attr("root_rank"))
    return tf.where(is_root, mean, tf.zeros_like(mean))


def of_allgather(operation: Any, gradients: Sequence[Any]) -> list:
    backward = Backward(operation)
    means = backward.allreduce(backward.dense(gradients), mpi_ops.Average)
    rank = _ranks.rank_in(backward.process_set)
    with tf.device("CPU"):
        lengths = tf.stack([tf.shape(each)[0] for each in operation.inputs])
        everyones = mpi_ops.allgather(lengths[None], **backward.options("rows"))
        starts = tf.reduce_sum(everyones[:rank], axis=0)
        ends = starts + lengths
    return [mean[starts[index] : ends[index]] for index, mean in enumerate(means)]


def of_alltoall(operation: Any, gradient: Any) -> list:
    backward = Backward(operation)
    (gradient,) = backward.dense([gradient])
    returned, _ = mpi_ops.alltoall(gradient, operation.outputs[1], **backward.options())
    return [returned, None]  # the splits have none


def of_reducescatter(operation: Any, gradients: Sequence[Any]) -> list:
    backward = Backward(operation)
    gathered = mpi_ops.grouped_allgather(backward.dense(gradients), **backward.options())
    dtype = gathered[0].dtype
    prescale, postscale = backward.factors().values()
    factor = tf.constant(prescale * postscale, tf.float64)
    if operation.get_attr("reduce_op") == mpi_ops.Average:
        factor /= tf.cast(_ranks.size_of(backward.process_set), tf.float64)
    return [undivided(each, backward.process_set) * tf.cast(factor, dtype) for each in gathered]


@tf.autograph.experimental.do_not_convert
def undivided(gathered: Any, process_set: Any) -> Any:
    """For an allgather inside another collective: its gradient is not divided by the ranks."""
    if not (gathered.dtype.is_floating or gathered.dtype.is_complex):
        return gathered

    @tf.custom_gradient
    def identity(tensor: Any) -> tuple:
        def backward(gradient: Any) -> Any:
            size = tf.cast(_ranks.size_of(process_set), tensor.dtype)
            return tf.convert_to_tensor(gradient) * size

        return tf.identity(tensor), backward

    return identity(gathered)
