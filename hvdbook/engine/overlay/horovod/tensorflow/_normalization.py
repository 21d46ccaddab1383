"""Makes Keras's Normalization layer follow its variables, so that a broadcast reaches it.

The layer computes with copies of them, which it makes when it is adapted or loaded.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from horovod.tensorflow import mpi_ops

SET_BY_HAND = "_horovod_set_by_hand"


class Statistic:
    """Stands in for the copy of a variable, unless the script has assigned its own value."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return self
        if self.name not in vars(layer):
            raise AttributeError(self.name)
        variable = vars(layer).get(f"adapt_{self.name}")
        is_set_by_hand = self.name in vars(layer).get(SET_BY_HAND, ())
        if variable is None or is_set_by_hand or not mpi_ops.is_initialized():
            return vars(layer)[self.name]
        return tf.cast(tf.reshape(variable, list(layer._broadcast_shape)), layer.compute_dtype)

    def __set__(self, layer: Any, value: Any) -> None:
        vars(layer)[self.name] = value
        vars(layer)[SET_BY_HAND] = {*vars(layer).get(SET_BY_HAND, ()), self.name}

    def __delete__(self, layer: Any) -> None:
        vars(layer).pop(self.name, None)


@functools.cache
def follow_the_variables(layer_class: Any) -> None:
    make_the_copies = layer_class.finalize_state

    @functools.wraps(make_the_copies)
    def finalize_state(layer: Any) -> None:
        make_the_copies(layer)
        vars(layer).pop(SET_BY_HAND, None)

    layer_class.finalize_state = finalize_state
    layer_class.mean = Statistic("mean")
    layer_class.variance = Statistic("variance")
