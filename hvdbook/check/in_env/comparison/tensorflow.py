"""The comparison in TensorFlow. The script runs eagerly, so every batch passes through Python."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2

from hvdbook.check.in_env.comparison.comparison import (
    NORMAL,
    UNIFORM,
    Comparison,
    concatenated,
    unclipped,
)
from hvdbook.check.in_env.observer.hooks import Nesting, leaves
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.wrapping import around

RANDOM_OPERATIONS = {
    gen_random_ops: {
        "random_uniform": UNIFORM,
        "random_standard_normal": NORMAL,
        "truncated_normal": NORMAL,
    },
    gen_stateless_random_ops_v2: {
        "stateless_random_uniform_v2": UNIFORM,
        "stateless_random_normal_v2": NORMAL,
        "stateless_truncated_normal_v2": NORMAL,
    },
}


def fixed(comparison: Comparison, value: float, original: Callable, *args: Any, **kw: Any) -> Any:
    drawn = original(*args, **kw)
    if not (comparison.fixes_noise and tf.executing_eagerly()):
        return drawn
    if value == NORMAL:
        comparison.note_noise(drawn.numpy())
    return tf.fill(drawn.shape, tf.cast(value, drawn.dtype))


def concatenate(parts: list) -> Any:
    """Pads with zeros, as padded_batch() does."""
    if parts[0] is None or isinstance(parts[0], tf.experimental.Optional):
        return parts[0]
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, parts, expand_nonconcat_dims=True)
    if isinstance(parts[0], tf.Tensor) and len({tuple(part.shape[1:]) for part in parts}) > 1:
        shape = np.max([part.shape for part in parts], axis=0)
        paddings = [[(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])] for part in parts]
        parts = list(map(tf.pad, parts, paddings))
    return tf.concat(parts, axis=0)


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Keras hands a missing sample weight to its step as an empty Optional."""
        return (type(None), ()) if isinstance(value, tf.experimental.Optional) else NotImplemented


class Iterators:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.nesting = Nesting()

    def create(self, original: Callable, iterator: Any, dataset: Any = None, **kwargs: Any) -> None:
        iterator._compared_dataset = dataset
        original(iterator, dataset, **kwargs)

    def hand_out(self, iterator: Any, batch: Any) -> Any:
        join = partial(concatenated, concatenate=concatenate)
        batch = self.comparison.hand_out(iterator, iterator._compared_dataset, batch, join)
        self.comparison.note_labels([np.asarray(each) for each in leaves(batch, tf.Tensor)])
        return batch

    def next(self, original: Callable, iterator: Any) -> Any:
        if not tf.executing_eagerly():
            return original(iterator)
        with self.nesting as is_outermost, self.comparison.loading():
            batch = original(iterator)
        return self.hand_out(iterator, batch) if is_outermost else batch

    def next_if_any(self, original: Callable, iterator: Any) -> Any:
        if not tf.executing_eagerly():
            return original(iterator)
        with self.nesting, self.comparison.loading():
            optional = original(iterator)
        if not optional.has_value():
            return optional
        return tf.experimental.Optional.from_value(self.hand_out(iterator, optional.get_value()))


def observe(_tensorflow: Any, recorder: Recorder) -> None:
    def write(variable: tf.Variable, value: np.ndarray) -> None:
        variable.assign(value)

    comparison = Comparison(recorder, lambda variable: variable.numpy(), write, Pickler)
    tf.config.run_functions_eagerly(True)
    for module, values in RANDOM_OPERATIONS.items():
        for name, value in values.items():
            around(module, name, partial(fixed, comparison, value))
    around(tf, "clip_by_global_norm", partial(unclipped, "clip_norm"))
    iterators = Iterators(comparison)
    around(OwnedIterator, "__init__", iterators.create)
    around(OwnedIterator, "_next_internal", iterators.next)
    around(OwnedIterator, "get_next_as_optional", iterators.next_if_any)
