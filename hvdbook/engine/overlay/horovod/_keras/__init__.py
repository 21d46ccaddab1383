"""What horovod.keras and horovod.tensorflow.keras share. Both work under Keras 2 and Keras 3."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from horovod._keras._wrapping import Options, is_keras_2, with_the_same_identity
from horovod.tensorflow import _optimizers
from horovod.tensorflow._layers import is_of_keras
from horovod.tensorflow.mpi_ops import global_process_set

hvd: Any = importlib.import_module("horovod.tensorflow")


def create_distributed_optimizer(keras: Any, optimizer: Any, **arguments: Any) -> Any:
    options = Options(**{"process_set": global_process_set, **arguments})
    inner = getattr(optimizer, "inner_optimizer", None)
    if inner is not None:  # a LossScaleOptimizer
        optimizer.register_local_var = distribute(inner, options).register_local_var
        return optimizer
    if not hasattr(optimizer, "apply_gradients"):
        raise TypeError(
            "DistributedOptimizer takes an optimizer, such as keras.optimizers.Adam(), "
            f"and got {optimizer!r}."
        )
    return distribute(optimizer if must_stay_itself(optimizer) else twin_of(optimizer), options)


def must_stay_itself(optimizer: Any) -> bool:
    """Whether it has what a config loses: state, or a link to an object of the script's."""
    if _optimizers.has_been_built(optimizer) or _optimizers.is_watched(optimizer):
        return True
    if hasattr(optimizer, "optimizers"):  # a MultiOptimizer
        return True
    if _optimizers.is_legacy(optimizer):
        settings = list(optimizer._hyper.values())
        if not optimizer._hypers_created and any(map(tf.is_tensor, settings)):
            return True
    else:
        settings = [getattr(optimizer, "_learning_rate", None)]
    return any(callable(each) and not is_of_keras(type(each)) for each in settings)


def is_a_setting(value: Any) -> bool:
    """A subclass's config may leave it out."""
    leaves = tf.nest.flatten(value)
    plain = (int, float, str, np.generic, np.ndarray)
    return bool(leaves) and all(isinstance(leaf, plain) for leaf in leaves)


def twin_of(optimizer: Any) -> Any:
    """A script may wrap one fresh optimizer for each of its models, so that one must stay fresh."""
    plain_class = getattr(optimizer, "_plain_class", type(optimizer))
    try:
        twin = plain_class.from_config(optimizer.get_config())
    except (TypeError, NotImplementedError):  # a class of the user's, with no whole config
        return optimizer
    for name, value in vars(optimizer).items():
        if is_a_setting(value):
            vars(twin)[name] = copy.copy(value)
        elif vars(twin).get(name) is None:
            vars(twin)[name] = value
    if tf.executing_eagerly():
        for ours, theirs in zip(
            _optimizers.variables_of(twin), _optimizers.variables_of(optimizer)
        ):
            ours.assign(theirs)
    return twin


def distribute(optimizer: Any, options: Options) -> Any:
    plain_class = getattr(optimizer, "_plain_class", type(optimizer))
    version = 2 if is_keras_2(plain_class) else 3
    adapter = importlib.import_module(f"horovod._keras._keras{version}")
    its_class = with_the_same_identity(adapter.distributed_class(plain_class, options), plain_class)
    object.__setattr__(optimizer, "__class__", its_class)
    optimizer._start_averaging()
    return optimizer


def load_model(
    keras: Any,
    wrap_optimizer: Callable[..., Any],
    filepath: Any,
    custom_optimizers: list | None,
    custom_objects: dict | None,
    legacy_opts: bool = False,  # the file tells the kind of its optimizer
) -> Any:
    known = {its_class.__name__: its_class for its_class in custom_optimizers or []}
    model = keras.models.load_model(filepath, custom_objects=known | (custom_objects or {}))
    if getattr(model, "optimizer", None) is not None:
        # wrap_optimizer takes a function that makes an optimizer, and returns another.
        make_distributed = wrap_optimizer(lambda: model.optimizer)
        model.optimizer = make_distributed()
    return model


def evaluated(result: Any) -> Any:
    if tf.compat.v1.executing_eagerly_outside_functions():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)


def broadcast_global_variables(backend: Any, root_rank: int) -> Any:
    return evaluated(hvd.broadcast_global_variables(root_rank))


def allreduce(
    backend: Any,
    value: Any,
    name: str | None,
    average: bool | None,
    prescale_factor: float,
    postscale_factor: float,
    op: int | None,
    compression: Any,
) -> Any:
    result = hvd.allreduce(
        tf.convert_to_tensor(value, name=name),
        average=average if op is None else None,  # horovod.keras gives True by default
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        op=op,
        compression=compression,
    )
    return evaluated(result)


def allgather(backend: Any, value: Any, name: str | None) -> Any:
    return evaluated(hvd.allgather(tf.convert_to_tensor(value, name=name)))


def broadcast(backend: Any, value: Any, root_rank: int, name: str | None) -> Any:
    return evaluated(hvd.broadcast(tf.convert_to_tensor(value, name=name), root_rank))


def reducescatter(backend: Any, value: Any, name: str | None, op: int) -> Any:
    return evaluated(hvd.reducescatter(tf.convert_to_tensor(value, name=name), op=op))
