"""Lets the collectives take Keras 3's variables, and the types that their kernels lack."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

FOR_ARITHMETIC = {tf.uint8, tf.int8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64}
FOR_COPYING = {*FOR_ARITHMETIC, tf.uint16, tf.int16, tf.bool}
AVERAGE, SUM, ADASUM = 0, 1, 2  # as in ReduceOp, in horovod/common/message.h


def as_tf(value: Any) -> Any:
    """The tf.Variable inside a variable of Keras 3. Anything else stays as it is."""
    inside = getattr(value, "_value", None)
    return inside if isinstance(inside, tf.Variable) else value


def check_reduction(dtype: tf.DType, op: int) -> None:
    if dtype == tf.bool and op in (AVERAGE, ADASUM):
        raise TypeError(
            "Booleans have no average. Use op=hvd.Max for `any` and op=hvd.Min for `all`, "
            "or cast them to float32 for the share that is true."
        )
    if dtype.is_complex and op not in (AVERAGE, SUM, ADASUM):
        raise TypeError(
            "Complex tensors take only op=hvd.Average and op=hvd.Sum. "
            "For another reduction, use hvd.allgather, and reduce its result."
        )


def encode(tensor: Any, op: int | None) -> tuple[Any, Callable[[Any], Any]]:
    """What to send, and a function that turns what is received back. Both have gradients."""
    tensor = tf.convert_to_tensor(tensor) if isinstance(tensor, np.ndarray) else as_tf(tensor)
    dtype = getattr(tensor, "dtype", None)
    known = FOR_COPYING if op is None else FOR_ARITHMETIC
    if not isinstance(dtype, tf.DType) or dtype.base_dtype in {*known, tf.string}:
        return tensor, lambda received: received
    dtype = dtype.base_dtype
    if op is not None:
        check_reduction(dtype, op)
    if dtype.is_complex:
        parts = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)
        return parts, lambda received: tf.complex(received[..., 0], received[..., 1])
    wider = tf.cast(tensor, tf.float32 if dtype.is_floating else tf.int64)
    return wider, lambda received: tf.cast(received, dtype)


def op_of(collective: Callable[..., Any], kwargs: dict) -> int | None:
    return kwargs.get("op", SUM) if "reduce" in collective.__name__ else None


def for_any_tensor(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    @tf.autograph.experimental.do_not_convert
    def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        sent, decode = encode(tensor, op_of(collective, kwargs))
        received = collective(sent, *args, **kwargs)
        if isinstance(received, tuple):  # alltoall's, with its splits
            return decode(received[0]), *received[1:]
        return decode(received)

    return wrapper


def for_any_tensors(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    @tf.autograph.experimental.do_not_convert
    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> list:
        encoded = [encode(tensor, op_of(collective, kwargs)) for tensor in tensors]
        received = collective([sent for sent, _ in encoded], *args, **kwargs)
        return [decode(each) for each, (_, decode) in zip(received, encoded)]

    return wrapper
