"""Takes BatchNorm and half precision out of the comparison in Keras 2 and 3."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.wrapping import around


def one_step_at_a_time(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Several steps in one call would read their batches ahead."""
    kwargs.pop("steps_per_execution", None)
    return original(*args, **kwargs)


def observe(keras: Any, _recorder: Recorder) -> None:
    def call(original: Callable, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Scales each sample by itself. Moving statistics alone could let a deep model overflow."""
        is_batch_norm = any("BatchNormalization" in each.__name__ for each in type(layer).__mro__)
        if not (is_batch_norm and args and isinstance(args[0], tf.Tensor)):
            return original(layer, *args, **kwargs)
        power = tf.reduce_mean(tf.square(args[0]), list(range(1, args[0].shape.rank)), True)
        return original(layer, args[0] * tf.math.rsqrt(power + 1e-3), training=False)

    around(keras.layers.Layer, "__call__", call)
    around(keras.Model, "compile", one_step_at_a_time)
    around(keras.mixed_precision, "set_global_policy", lambda *_: None)
