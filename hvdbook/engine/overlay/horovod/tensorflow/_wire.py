"""Lets the collectives take Keras 3's variables, and the types that their kernels lack."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from horovod.common.process_sets import global_process_set
from horovod.tensorflow import _integers, _ranks, mpi_ops

# The types that each kernel takes.
REDUCESCATTER_TYPES = {tf.int32, tf.int64, tf.float16, tf.float32, tf.float64}
ALLREDUCE_TYPES = {*REDUCESCATTER_TYPES, tf.uint8, tf.int8}
IN_PLACE_TYPES = {*ALLREDUCE_TYPES, tf.bool}
COPY_TYPES = {*IN_PLACE_TYPES, tf.uint16, tf.int16}

Collective = Callable[..., Any]
as_written = tf.autograph.experimental.do_not_convert


def as_tf(value: Any) -> Any:
    """The tf.Variable inside a variable of Keras 3. Anything else stays as it is."""
    inside = getattr(value, "_value", None)
    return inside if isinstance(inside, tf.Variable) else value


def as_input(value: Any) -> Any:
    """A variable stays one, as an unnamed collective in a graph is named after it."""
    value = as_tf(value)
    return value if isinstance(value, tf.Variable) else tf.convert_to_tensor(value)


def as_pairs(tensor: Any) -> Any:
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)


def from_pairs(pairs: Any) -> Any:
    return tf.complex(*tf.unstack(pairs, 2, axis=-1))


def check_rows(collective: Collective, tensor: Any) -> None:
    """A scalar that is sent as a pair of numbers would pass for two rows."""
    if tensor.shape.rank == 0 and not collective.__name__.endswith(("allreduce", "broadcast")):
        raise ValueError(
            f"{collective.__name__.lstrip('_')} works along the first axis, and a scalar has none. "
            "Reshape it to [1]."
        )


def for_each_type(collective: Callable[[list], list], tensors: Iterable[Any]) -> list:
    """A grouped kernel takes tensors of one type."""
    by_type: dict[tf.DType, dict[int, Any]] = defaultdict(dict)
    for index, tensor in enumerate(map(as_input, tensors)):
        by_type[tensor.dtype.base_dtype][index] = tensor
    results: dict[int, Any] = {}
    for group in by_type.values():
        results.update(zip(group, collective(list(group.values()))))
    return [results[index] for index in sorted(results)]


# ---- Collectives that copy ----


def encode(collective: Collective, tensor: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What to send, and a function that turns what is received back. Both have gradients."""
    dtype = tensor.dtype.base_dtype
    if dtype in {*COPY_TYPES, tf.string}:  # the kernel has its own error for strings
        return tensor, lambda received: received
    if dtype.is_complex:
        check_rows(collective, tensor)
        return as_pairs(tensor), from_pairs
    wider = tf.cast(tensor, tf.float32 if dtype.is_floating else tf.int64)
    return wider, lambda received: tf.cast(received, dtype)


def copies_any_tensor(collective: Collective) -> Collective:
    @functools.wraps(collective)
    @as_written
    def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        sent, decode = encode(collective, as_input(tensor))
        received = collective(sent, *args, **kwargs)
        if isinstance(received, tuple):  # alltoall's, with its splits
            return decode(received[0]), *received[1:]
        return decode(received)

    return wrapper


def copies_any_tensors(collective: Collective) -> Collective:
    @functools.wraps(collective)
    @as_written
    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> list:
        def copy(group: list) -> list:
            sent, decoders = zip(*(encode(collective, tensor) for tensor in group))
            received = collective(list(sent), *args, **kwargs)
            return [decode(each) for decode, each in zip(decoders, received)]

        return for_each_type(copy, tensors)

    return wrapper


def copies_any_variables(broadcast_in_place: Collective) -> Collective:
    @functools.wraps(broadcast_in_place)
    @as_written
    def wrapper(
        variables: Any, root_rank: int, name: Any = None, process_set: Any = global_process_set
    ) -> list:
        def copy(group: list) -> list:
            if group[0].dtype.base_dtype in IN_PLACE_TYPES:
                return broadcast_in_place(group, root_rank, name, process_set)
            send = functools.partial(mpi_ops.broadcast, name=name, process_set=process_set)
            return [tf.identity(each.assign(send(each, root_rank))) for each in group]

        # The kernel locks each variable, so it would wait for ever for one that is listed twice.
        variables = [as_tf(variable) for variable in variables]
        distinct = {id(variable): variable for variable in variables}
        values = dict(zip(distinct, for_each_type(copy, distinct.values())))
        return [values[id(variable)] for variable in variables]

    return wrapper


# ---- Collectives that reduce ----


def check_reduction(dtype: tf.DType, op: int) -> None:
    if dtype == tf.bool and op in (mpi_ops.Average, mpi_ops.Adasum):
        raise TypeError(
            "Booleans have no average. Use op=hvd.Max for `any` and op=hvd.Min for `all`, "
            "or cast them to float32 for the share that is true."
        )
    if dtype.is_complex and op in (mpi_ops.Min, mpi_ops.Max, mpi_ops.Product):
        raise TypeError(
            "Complex tensors take only op=hvd.Average and op=hvd.Sum. "
            "For another reduction, use hvd.allgather, and reduce its result."
        )
    if dtype.is_integer and op == mpi_ops.Adasum:
        raise TypeError("Adasum takes no integers. Cast them to float32.")


def scaled(tensor: Any, factor: float) -> Any:
    exact = tf.float32 if tensor.dtype == tf.float16 else tensor.dtype.base_dtype
    return tensor if factor == 1 else tf.cast(tf.cast(tensor, exact) * factor, tensor.dtype)


class Reduction:
    """One call of a collective that reduces. It is applied to tensors of one type."""

    def __init__(
        self,
        collective: Collective,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        **options: Any,
    ) -> None:
        self.collective = collective
        self.op = mpi_ops.Sum if op is None else op
        self.prescale = prescale_factor
        self.postscale = postscale_factor
        self.options = options

    def send(self, tensors: list, **changes: Any) -> list:
        options = {"op": self.op, **self.options, **changes}
        if "grouped" in self.collective.__name__:
            return self.collective(tensors, **options)
        return [self.collective(tensors[0], **options)]

    def __call__(self, tensors: list) -> list:
        dtype = tensors[0].dtype.base_dtype
        check_reduction(dtype, self.op)
        if dtype.is_complex:
            self.check_rows(tensors)
            return [from_pairs(each) for each in self([as_pairs(each) for each in tensors])]
        if dtype.is_integer or dtype == tf.bool:
            return self.of_integers(tensors, dtype)
        if dtype == tf.bfloat16:
            wider = [tf.cast(each, tf.float32) for each in tensors]
            return [tf.cast(each, dtype) for each in self(wider)]
        # The kernels hold the factors in float32, and only a sum's gradient can pass through them.
        if dtype != tf.float64 and self.op in (mpi_ops.Sum, mpi_ops.Average, mpi_ops.Adasum):
            factors = {"prescale_factor": self.prescale, "postscale_factor": self.postscale}
            return self.send(tensors, **factors)
        results = self.send([scaled(each, self.prescale) for each in tensors])
        return [scaled(each, self.postscale) for each in results]

    def of_integers(self, tensors: list, dtype: tf.DType) -> list:
        known = ALLREDUCE_TYPES if "allreduce" in self.collective.__name__ else REDUCESCATTER_TYPES
        if dtype in known and self.op != mpi_ops.Average and self.prescale == self.postscale == 1:
            return self.send(tensors)
        wide = [_integers.scaled(_integers.widened(each), self.prescale) for each in tensors]
        if self.op == mpi_ops.Average:
            self.check_rows(tensors)
            size = _ranks.size_of(self.options.get("process_set", global_process_set))
            add_up = functools.partial(self.send, op=mpi_ops.Sum)
            results = _integers.means(add_up, wide, size, self.postscale)
        else:
            compares = self.op in (mpi_ops.Min, mpi_ops.Max)
            unscaled = _integers.reduce_as_int64(self.send, wide, compares)
            results = [_integers.scaled(each, self.postscale) for each in unscaled]
        return [tf.cast(each, dtype) for each in results]

    def check_rows(self, tensors: list) -> None:
        for tensor in tensors:
            check_rows(self.collective, tensor)


def default_name(collective: Collective, tensors: list) -> str | None:
    """After the caller's tensors. The names of what is sent depend on the rest of the graph."""
    if tf.executing_eagerly():
        return None
    kind = collective.__name__.title().replace("_", "")
    ends = dict.fromkeys([tensors[0].name, tensors[-1].name])
    return re.sub(r"\W", "_", "_".join([f"Horovod{kind}", *ends]), flags=re.ASCII)


def reduces_any_tensors(collective: Collective) -> Collective:
    @functools.wraps(collective)
    @as_written
    def wrapper(tensors: Any, name: str | None = None, **options: Any) -> list:
        def reduce(group: list) -> list:
            its_name = name or default_name(collective, group)
            return Reduction(collective, name=its_name, **options)(group)

        return for_each_type(reduce, tensors)

    return wrapper


def reduces_any_tensor(collective: Collective) -> Collective:
    of_a_list = reduces_any_tensors(collective)

    @functools.wraps(collective)
    @as_written
    def wrapper(tensor: Any, name: str | None = None, **options: Any) -> Any:
        return of_a_list([tensor], name, **options)[0]

    return wrapper
