"""Finds TensorFlow's objects among the keyword values of an elastic state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from horovod.tensorflow._models import is_variable
from horovod.tensorflow._optimizers import is_optimizer

DEPTH = 4  # of lists, dictionaries and attributes


def is_model(value: Any) -> bool:
    """A layer or a metric counts as one."""
    is_of_keras_3 = hasattr(type(value), "variables") and hasattr(type(value), "get_config")
    return (isinstance(value, tf.Module) or is_of_keras_3) and not is_optimizer(value)


def members_of(value: Any) -> dict:
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if inspect.isclass(value) or inspect.ismodule(value) or tf.is_tensor(value):
        return {}
    return getattr(value, "__dict__", {})


def live_objects(value: Any, path: str, depth: int = DEPTH) -> Iterator[tuple[str, Any]]:
    """Each variable, model and optimizer in the value, with the path to it."""
    if isinstance(value, (int, float, str)):
        return
    if is_variable(value) or is_optimizer(value) or is_model(value):
        yield path, value
    elif depth:
        for key, member in members_of(value).items():
            yield from live_objects(member, f"{path}.{key}", depth - 1)
