"""Small steps around model.fit, in a form that is right on any build of Horovod."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf


def set_threads(threads: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)


def as_tf(variable: Any) -> tf.Variable:
    """A stock Horovod needs the TensorFlow variable that is inside a Keras variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def model_variables(model: keras.Model) -> list[tf.Variable]:
    """The weights and the optimizer's state, without the seeds of dropout."""
    state = model.optimizer.variables if model.compiled else []
    return list(map(as_tf, model.weights + state))


def weights_of(model: keras.Model) -> Iterator[np.ndarray]:
    return (weight.numpy() for weight in model.trainable_weights)


def average_statistics(model: keras.Layer, name: str) -> None:
    """BatchNorm's running statistics have no gradients, so they need their own average."""
    for index, statistic in enumerate(model.weights):
        if statistic.name in ("moving_mean", "moving_variance"):
            statistic.assign(hvd.allreduce(statistic.value, name=f"{name}_statistic_{index}"))


def check_logits(model: keras.Model) -> None:
    """Reject a final softmax, if the loss is set to take logits."""
    settings = model.loss.get_config() if isinstance(model.loss, keras.Loss) else {}
    if not settings.get("from_logits") or not model.layers:
        return
    last = model.layers[-1]
    has_softmax = getattr(last, "activation", None) is keras.activations.softmax
    if has_softmax or isinstance(last, keras.layers.Softmax):
        sys.exit(
            "The model ends in a softmax, and the loss applies another. Remove it from the model."
        )


class Seeds:
    """The state of dropout and of the other random layers."""

    def __init__(self, models: list[keras.Layer]):
        variables = [variable for model in models for variable in model.variables]
        self.states = [variable for variable in variables if "seed_generator" in variable.path]

    def reset(self, seed: int) -> None:
        if self.states:
            self.assign(tf.constant(seed))

    @tf.function
    def assign(self, seed: tf.Tensor) -> None:
        for index, state in enumerate(self.states):
            counter = index << 20  # far apart, so that each layer draws different numbers
            state.assign(tf.stack([seed, counter]))
