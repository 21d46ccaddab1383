"""Reduces integers and booleans in 64 bits, so that a mean is exact and does not overflow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Reduce = Callable[[list], list]


def widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == tf.uint64 else tf.cast(tensor, tf.int64)


def scaled(tensor: Any, factor: float) -> Any:
    """Rounds towards zero."""
    return tensor if factor == 1 else tf.cast(tf.cast(tensor, tf.float64) * factor, tensor.dtype)


def reduce_as_int64(reduce: Reduce, tensors: list, compares: bool = False) -> list:
    """There is no kernel for uint64. Sums and products have the same bits in int64."""
    if tensors[0].dtype == tf.int64:
        return reduce(tensors)
    flip = tf.constant(tf.int64.min if compares else 0, tf.int64)  # the sign bit, to keep the order
    sent = [tf.bitwise.bitwise_xor(tf.bitcast(each, tf.int64), flip) for each in tensors]
    return [tf.bitcast(tf.bitwise.bitwise_xor(each, flip), tf.uint64) for each in reduce(sent)]


def divide(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """The quotient, rounded towards zero, and the remainder."""
    quotient = tf.truncatediv(dividend, divisor)
    return quotient, dividend - quotient * divisor


def means(add_up: Reduce, tensors: list, size: Any, factor: float) -> list:
    """Each rank divides first. Neither the quotients nor the remainders overflow when summed."""
    size = tf.cast(size, tensors[0].dtype)
    parts = [tf.stack(divide(tensor, size), axis=-1) for tensor in tensors]
    sums = reduce_as_int64(add_up, parts)
    return [mean_of(each, size, factor) for each in sums]


def mean_of(sums: Any, size: Any, factor: float) -> Any:
    quotients, remainders = tf.unstack(sums, 2, axis=-1)
    carry, remainder = divide(remainders, size)
    mean = quotients + carry
    if factor != 1:
        whole, rest, divisor = (tf.cast(each, tf.float64) for each in (mean, remainder, size))
        return tf.cast((whole * divisor + rest) * factor / divisor, mean.dtype)
    if mean.dtype.is_unsigned:
        return mean
    # A remainder of the opposite sign puts the true mean nearer to zero.
    return tf.where(tf.sign(mean) * remainder < 0, mean - tf.sign(mean), mean)
