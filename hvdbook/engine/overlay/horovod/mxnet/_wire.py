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


def cast(array: NDArray, dtype: Any) -> NDArray:
    """A copy in the plain memory layout. The library cannot read MKL-DNN's layouts."""
    if not array.size:  # MXNet's operators take a length of 0 for an unknown length
        return mx.nd.array(np.empty(array.shape), array.context, dtype)
    return array.astype(dtype)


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
    parts = [part for array in arrays for part in divided(array, reduction.prescale, size)]
    sums = collective(parts, name, *Reduction(Sum))
    pairs = zip(sums[::2], sums[1::2])
    return [mean_of(*pair, reduction.postscale, size) for pair in pairs]


def divided(array: NDArray, factor: float, size: int) -> tuple[NDArray, NDArray]:
    """The quotient, rounded towards zero, and the remainder."""
    if not array.size:
        return cast(array, np.int64), cast(array, np.int64)
    if factor != 1:
        array = array.astype(np.float64) * factor
    array = array.astype(np.int64)
    quotient = array / size
    return quotient, array - quotient * size


def mean_of(quotients: NDArray, remainders: NDArray, factor: float, size: int) -> NDArray:
    if not quotients.size:
        return quotients
    if factor != 1:
        total = quotients.astype(np.float64) * size + remainders.astype(np.float64)
        return total * factor / size
    carry, rest = divided(remainders, 1, size)
    whole = quotients + carry
    is_too_far_from_zero = whole.sign() * rest.sign() == -1
    return whole + rest.sign() * is_too_far_from_zero
