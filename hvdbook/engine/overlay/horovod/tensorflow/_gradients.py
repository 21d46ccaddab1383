"""Averages gradients, for DistributedGradientTape and for the optimizers."""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from horovod.common.util import split_list
from horovod.tensorflow import mpi_ops
from horovod.tensorflow._ranks import has_company, is_elastic
from horovod.tensorflow._wire import as_tf, as_written
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

hvd: Any = importlib.import_module("horovod.tensorflow")  # which is importing this module
Buckets = tuple[tuple[int, ...], ...]  # the indices of the gradients that travel together

IN_XLA = (
    "Horovod's collectives cannot be compiled by XLA. Leave jit_compile=True off this tf.function, "
    "and put it on an inner one that only computes the loss or the rank's own gradients."
)
NO_ADASUM = (
    "TensorFlow's optimizers cannot be wrapped with op=hvd.Adasum. Use op=hvd.Average, "
    "or combine the gradients with DistributedGradientTape(tape, op=hvd.Adasum)."
)


def is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def divided(gradient: Any, divisor: Any) -> Any:
    divisor = tf.cast(divisor, gradient.dtype)
    if is_sparse(gradient):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return gradient / divisor


def mark_as_reduced(gradients: Sequence[Any]) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient._horovod_reduced = True


def are_reduced(gradients: Sequence[Any]) -> bool:
    """Whether these very tensors are the results of a reduction."""
    present = [gradient for gradient in gradients if gradient is not None]
    return bool(present) and all(hasattr(each, "_horovod_reduced") for each in present)


@dataclass(frozen=True)
class Taped:
    """On a variable whose gradients a DistributedGradientTape makes. They may be edited since."""

    process_set: Any
    is_local: bool


def taped(variable: Any) -> Taped | None:
    return getattr(as_tf(variable), "_horovod_taped", None)


def set_taped(variable: Any, mark: Taped | None) -> None:
    if isinstance(variable, tf.Variable):
        variable._horovod_taped = mark


@dataclass(frozen=True)
class Exchange:
    name: str
    device_dense: str
    device_sparse: str
    compression: Any
    op: int
    gradient_predivide_factor: float
    process_set: Any

    def __call__(self, gradients: list, buckets: Buckets, generic_names: bool) -> list:
        results = list(gradients)
        with tf.name_scope(f"{self.name}_Allreduce"):
            for bucket in buckets:
                # By place, as the names of layers may differ between ranks.
                name = f"HorovodAllreduce_{bucket[0]}_{bucket[-1]}"
                members = [gradients[index] for index in bucket]
                for index, result in zip(bucket, self.reduce(members, name, generic_names)):
                    results[index] = result
        return results

    def reduce(self, gradients: list, name: str, generic_names: bool) -> list:
        options = {
            "op": self.op,
            "process_set": self.process_set,
            "ignore_name_scope": generic_names,
            "name": name,
        }
        single = hvd._allreduce_cond if is_elastic() else hvd.allreduce
        grouped = hvd._grouped_allreduce_cond if is_elastic() else hvd.grouped_allreduce
        first = gradients[0]
        if is_sparse(first):
            values = tf.identity(first.values, f"{name}_values")  # its allgather takes that name
            indices = tf.identity(first.indices, f"{name}_indices")
            named = tf.IndexedSlices(values, indices, first.dense_shape)
            return [single(named, device_sparse=self.device_sparse, **options)]
        options.update(
            device_dense=self.device_dense,
            compression=self.compression,
            prescale_factor=1 / self.gradient_predivide_factor,
            postscale_factor=self.gradient_predivide_factor,
        )
        return grouped(gradients, **options) if len(gradients) > 1 else [single(first, **options)]


@functools.cache
def as_a_graph(exchange: Exchange) -> Callable[..., list]:
    """Run eagerly, each collective would wait for the one before it."""
    return tf.function(lambda *values: exchange(*values), autograph=False, reduce_retracing=True)


def buckets_of(gradients: list, variables: Sequence[Any], groups: Any) -> Buckets:
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    if groups is None:
        return tuple((index,) for index in present)
    if isinstance(groups, list):
        number_of = {as_tf(each).ref(): n for n, group in enumerate(groups) for each in group}
        numbers = [number_of.get(variables[index].ref(), -1 - index) for index in present]
    else:
        numbers = [n for n, group in enumerate(split_list(present, groups)) for _ in group]
    buckets = defaultdict(list)
    for index, number in zip(present, numbers):
        # A grouped allreduce takes dense tensors of one type.
        gradient = gradients[index]
        buckets[index if is_sparse(gradient) else (number, gradient.dtype)].append(index)
    return tuple(map(tuple, buckets.values()))


def alike_on_all_ranks(gradients: list, variables: Sequence[Any], process_set: Any) -> list:
    """In eager code, ranks may take different branches. A layer that one skipped gets zeros."""
    mine = [[each is not None and not is_sparse(each), is_sparse(each)] for each in gradients]
    kinds = mpi_ops._allreduce(tf.cast(mine, tf.float32), process_set=process_set).numpy()
    alike = []
    for gradient, variable, (dense, sparse) in zip(gradients, variables, kinds):
        if dense:
            gradient = tf.zeros_like(variable) if gradient is None else gradient
            gradient = tf.convert_to_tensor(gradient)
        elif sparse and gradient is None:
            no_values = tf.zeros([0, *variable.shape[1:]], variable.dtype)
            gradient = tf.IndexedSlices(no_values, tf.zeros([0], tf.int64), tf.shape(variable))
        elif sparse:
            indices = tf.cast(gradient.indices, tf.int64)
            gradient = tf.IndexedSlices(gradient.values, indices, gradient.dense_shape)
        alike.append(gradient)
    return alike


def make_reducer(
    name: str,
    device_dense: str,
    device_sparse: str,
    compression: Any,
    sparse_as_dense: bool,
    op: int,
    gradient_predivide_factor: float,
    groups: Any,
    process_set: Any,
) -> Callable[..., list]:
    """A function from this rank's gradients, and their variables, to those of all ranks."""
    exchange = Exchange(
        name, device_dense, device_sparse, compression, op, gradient_predivide_factor, process_set
    )

    @as_written
    def reduce(gradients: Any, variables: Any, use_generic_names: bool = False) -> list:
        gradients, variables = list(gradients), [as_tf(variable) for variable in variables]
        if sparse_as_dense:
            gradients = [tf.convert_to_tensor(g) if is_sparse(g) else g for g in gradients]
        if not gradients or not has_company(process_set):
            return gradients
        eager = tf.executing_eagerly()
        if eager and process_set.included():
            gradients = alike_on_all_ranks(gradients, variables, process_set)
        elif GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
            raise NotImplementedError(IN_XLA)
        run = as_a_graph(exchange) if eager else exchange
        return run(gradients, buckets_of(gradients, variables, groups), use_generic_names)

    return reduce


def for_any_sources(gradient: Callable[..., list]) -> Callable[..., Any]:
    """Wraps the distributed tape's method, which knows only lists of tf.Variable."""

    @functools.wraps(gradient)
    @as_written
    def wrapper(
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        flat = [as_tf(source) for source in tf.nest.flatten(sources)]
        results = gradient(tape, target, flat, output_gradients, use_generic_names)
        if tf.UnconnectedGradients(unconnected_gradients) == tf.UnconnectedGradients.ZERO:
            results = [tf.zeros_like(s) if r is None else r for s, r in zip(flat, results)]
        for source in flat:
            set_taped(source, Taped(tape.process_set, source.ref() in tape._local_sources))
        mark_as_reduced(results)
        return tf.nest.pack_sequence_as(sources, results)

    return wrapper
