"""Observes what TensorFlow does outside Keras: its iterators, and its old sessions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from hvdbook.check.in_env.observer.recorder import Recorder, stack
from hvdbook.wrapping import around, turn_off_autotuning


def observe(tf: Any, recorder: Recorder) -> None:
    def iterate(original: Callable, *args: Any, **kwargs: Any) -> None:
        recorder.emit_once("loader")
        original(*args, **kwargs)

    def apply_gradients(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            recorder.emit("session", stack=stack())
        return original(*args, **kwargs)

    turn_off_autotuning(tf, OwnedIterator)
    around(OwnedIterator, "__init__", iterate)
    around(tf.compat.v1.train.Optimizer, "apply_gradients", apply_gradients)
