"""Batch normalisation over the batches of all ranks.

Keras's own layer has the option `synchronized`, which knows only tf.distribute. Here it learns
Horovod, so a saved model needs no layer of Horovod's, and is synchronised again when it is loaded.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from horovod.tensorflow import mpi_ops
from horovod.tensorflow._ranks import is_distributed

KerasLayer: Any = tf.keras.layers.BatchNormalization
DEFAULT_NAME = "sync_batch_normalization"
IS_KERAS_2 = KerasLayer.__module__.startswith("tf_keras.")


def moments_of_all_ranks(batch: Any, axes: list[int], keepdims: bool, mask: Any) -> tuple:
    """A rank's batch may be smaller than another's, or empty."""
    weights = tf.ones_like(batch)
    if mask is not None:
        weights *= tf.cast(mask, batch.dtype)[..., None]
        batch = tf.where(weights > 0, batch, tf.zeros_like(batch))
    count = tf.reduce_sum(weights, axes, keepdims=True)
    mean = tf.math.divide_no_nan(tf.reduce_sum(batch, axes, keepdims=True), count)
    spread = tf.reduce_sum(weights * tf.square(batch - mean), axes, keepdims=True)

    # In float64, as the variance comes from the difference of two large numbers.
    count, mean, spread = (tf.cast(each, tf.float64) for each in (count, mean, spread))
    mine = tf.stack([count, count * mean, spread + count * tf.square(mean)])
    count, total, squares = tf.unstack(mpi_ops._allreduce(mine, op=mpi_ops.Sum), 3)
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.nn.relu(tf.math.divide_no_nan(squares, count) - tf.square(mean))
    moments = [tf.cast(each, batch.dtype) for each in (mean, variance)]
    return tuple(each if keepdims else tf.squeeze(each, axes) for each in moments)


def is_synchronized(layer: Any) -> bool:
    return layer.synchronized and is_distributed()


@functools.cache
def span_the_ranks(layer_class: Any) -> None:
    moments_of_one_rank = layer_class._moments

    @functools.wraps(moments_of_one_rank)
    def in_keras_2(
        layer: Any, inputs: Any, reduction_axes: list[int], keep_dims: bool, mask: Any = None
    ) -> tuple:
        if not is_synchronized(layer):
            return moments_of_one_rank(layer, inputs, reduction_axes, keep_dims, mask)
        if layer.virtual_batch_size is not None:
            raise ValueError(
                "A virtual batch cannot span the ranks. With virtual_batch_size, "
                "use a BatchNormalization that is not synchronized."
            )
        return moments_of_all_ranks(inputs, reduction_axes, keep_dims, mask)

    @functools.wraps(moments_of_one_rank)
    def in_keras_3(layer: Any, inputs: Any, mask: Any) -> tuple:
        if not is_synchronized(layer):
            return moments_of_one_rank(layer, inputs, mask)
        return moments_of_all_ranks(inputs, list(layer._reduction_axes), False, mask)

    # In Keras 2 it is a base class, which the older experimental.SyncBatchNormalization shares.
    owner: Any = next(each for each in layer_class.__mro__ if "_moments" in vars(each))
    owner._moments = in_keras_2 if owner.__module__.startswith("tf_keras.") else in_keras_3


class SyncBatchNormalization(KerasLayer):
    """As Keras's BatchNormalization, with its arguments, but over the batches of all ranks.

    While it trains, every rank must call it.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization has no fused kernel. Leave out `fused`.")
        if not kwargs.get("name"):
            earlier = tf.keras.backend.get_uid(DEFAULT_NAME) - 1
            kwargs["name"] = f"{DEFAULT_NAME}_{earlier}" if earlier else DEFAULT_NAME
        super().__init__(**{**kwargs, "synchronized": True})

    def get_config(self) -> dict:
        return {**super().get_config(), "synchronized": True}


# Keras saves a layer under the name and the module of its class.
SyncBatchNormalization.__name__ = KerasLayer.__name__
SyncBatchNormalization.__module__ = KerasLayer.__module__ if IS_KERAS_2 else "keras.layers"
