"""Converts arrays to what Horovod's library can send, and back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from horovod.mxnet.mpi_ops import Adasum, Average, Sum
from mxnet.ndarray import NDArray

# Takes arrays of one type, a name, an op and the two scale factors.
Collective = Callable[..., list[NDArray]]


class Reduction(NamedTuple):
    op: int
    prescale: float = 1.0
    postscale: float = 1.0


def empty(shape: tuple, context: mx.Context, dtype: Any) -> NDArray:
    """MXNet's operators take a length of 0 for an unknown length, so none can make this array."""
    return mx.nd.array(np.empty(shape), context, dtype)


def cast(array: NDArray, dtype: Any) -> NDArray:
    """A copy in the plain memory layout. The library cannot read MKL-DNN's layouts."""
    return array.astype(dtype) if array.size else empty(array.shape, array.context, dtype)


def packed(array: NDArray) -> NDArray:
    return cast(array, np.int32 if array.dtype == np.bool_ else array.dtype)


def unpacked(array: NDArray, dtype: Any) -> NDArray:
    return array if array.dtype == dtype else cast(array, dtype)


def check(reduction: Reduction, arrays: Sequence[NDArray]) -> None:
    if reduction.op == Adasum:
        raise NotImplementedError("Horovod has no Adasum for MXNet. Use op=hvd.Average.")
    is_logical = reduction.op != Average and reduction == Reduction(reduction.op)
    if not is_logical and any(array.dtype == np.bool_ for array in arrays):
        raise TypeError("Booleans cannot be averaged or scaled. Convert them to numbers first.")


def positions_by_type(arrays: Sequence[NDArray]) -> list[list[int]]:
    positions = defaultdict(list)
    for position, array in enumerate(arrays):
        positions[array.dtype].append(position)
    return list(positions.values())


def reduce(
    collective: Collective, arrays: Sequence[NDArray], name: str, reduction: Reduction, size: int
) -> list[NDArray]:
    """Sends one group for each type."""
    results: dict[int, NDArray] = {}
    for number, positions in enumerate(positions_by_type(arrays)):
        group = [arrays[position] for position in positions]
        its_name = f"{name}.type{number}" if number else name
        reduced = reduce_one_type(collective, group, its_name, reduction, size)
        results.update(zip(positions, reduced))
    return [results[position] for position in range(len(arrays))]


def reduce_one_type(
    collective: Collective, arrays: list[NDArray], name: str, reduction: Reduction, size: int
) -> list[NDArray]:
    dtype = arrays[0].dtype
    if reduction.op == Average and np.issubdtype(dtype, np.integer):
        results = average_integers(collective, arrays, name, reduction, size)
    else:
        results = collective([packed(array) for array in arrays], name, *reduction)
    return [unpacked(result, dtype) for result in results]


def average_integers(
    collective: Collective, arrays: list[NDArray], name: str, reduction: Reduction, size: int
) -> list[NDArray]:
    """Sums the quotients and the remainders of a division by `size`. Neither sum can overflow."""
    pairs = [as_pairs(array, reduction.prescale, size) for array in arrays]
    sums = collective(pairs, name, *Reduction(Sum))
    return [mean_of(each, reduction.postscale, size) for each in sums]


def divided(array: NDArray, size: int) -> tuple[NDArray, NDArray]:
    """The quotient, rounded towards zero, and the remainder."""
    quotient = array / size
    return quotient, array - quotient * size


def as_pairs(array: NDArray, factor: float, size: int) -> NDArray:
    if not array.size:
        return empty((*array.shape, 2), array.context, np.int64)
    if factor != 1:
        array = array.astype(np.float64) * factor
    return mx.nd.stack(*divided(array.astype(np.int64), size), axis=-1)


def mean_of(sums: NDArray, factor: float, size: int) -> NDArray:
    if not sums.size:
        return empty(sums.shape[:-1], sums.context, np.int64)
    quotients, remainders = sums.split(2, axis=-1, squeeze_axis=True)
    if factor != 1:
        total = quotients.astype(np.float64) * size + remainders.astype(np.float64)
        return total * factor / size
    carry, rest = divided(remainders, size)
    whole = quotients + carry
    is_too_far_from_zero = whole.sign() * rest.sign() == -1
    return whole + rest.sign() * is_too_far_from_zero
