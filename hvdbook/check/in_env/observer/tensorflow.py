"""Observes what TensorFlow does outside Keras: its iterators, and its old sessions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from hvdbook.check.in_env.observer.hooks import around
from hvdbook.check.in_env.observer.recorder import Recorder, stack


def without_autotuning(tf: Any, dataset: Any) -> Any:
    """A deleted iterator may wait a minute for its tuner to wake up, which looks like a stall."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def observe(tf: Any, recorder: Recorder) -> None:
    def iterate(original: Callable, iterator: Any, dataset: Any = None, **kwargs: Any) -> None:
        recorder.emit_once("loader")
        if dataset is not None:
            dataset = without_autotuning(tf, dataset)
        original(iterator, dataset, **kwargs)

    def apply_gradients(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            recorder.emit("session", stack=stack())
        return original(*args, **kwargs)

    around(OwnedIterator, "__init__", iterate)
    around(tf.compat.v1.train.Optimizer, "apply_gradients", apply_gradients)
