"""What Horovod needs of a model and its optimizer, under Keras 2 and under Keras 3."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from horovod.tensorflow import mpi_ops
from horovod.tensorflow._gradients import has_company, set_taped
from horovod.tensorflow._wire import as_tf
from horovod.tensorflow.functions import allgather_object, broadcast_variables

NO_XLA = (
    "Horovod's collectives cannot be compiled by XLA, so this model trains with jit_compile=False. "
    "Give that to compile() to hide this notice."
)
UNLIKE = (
    "The ranks have different {}, so the root's cannot be broadcast. "
    "Build the same model on all ranks, and build its optimizer for the same variables."
)


def weights_of(model: Any) -> list:
    """Without the seeds of dropout, which should differ between the ranks."""
    try:
        weights = [as_tf(weight) for weight in model.weights]
    except ValueError:  # Keras 2's model has not been built
        return []
    return [each for each in weights if isinstance(each, tf.Variable)]  # a vocabulary is none


def state_of(optimizer: Any) -> list:
    variables = [] if optimizer is None else optimizer.variables
    return [as_tf(variable) for variable in (variables() if callable(variables) else variables)]


def averaging_of(optimizer: Any) -> Any:
    """What DistributedOptimizer has added to it, or None."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_horovod", None)


def shapes_agree(variables: list) -> bool:
    shapes = [tuple(variable.shape) for variable in variables]
    return all(each == shapes for each in allgather_object(shapes))


def shared_weights(model: Any, local: Collection[Any] = ()) -> list:
    return [weight for weight in weights_of(model) if weight.ref() not in local]


def broadcast_model(model: Any, optimizer: Any, root_rank: int, local: Collection = ()) -> None:
    """One rank's optimizer may have state that another's lacks, as after a resume."""
    weights = shared_weights(model, local)
    if not shapes_agree(weights):
        raise ValueError(UNLIKE.format("weights"))
    broadcast_variables(weights, root_rank)

    count = len(state_of(optimizer))
    if count < max(allgather_object(count)):
        build = getattr(optimizer, "_create_all_weights", None) or optimizer.build
        build(model.trainable_variables)
    if not shapes_agree(state_of(optimizer)):
        raise ValueError(UNLIKE.format("optimizer variables"))
    broadcast_variables(state_of(optimizer), root_rank)


@functools.cache
def prepare_training(model_class: Any) -> None:
    """Steps in where Keras makes the training step of a model."""
    make_train_function = model_class.make_train_function

    @functools.wraps(make_train_function)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras compiles the whole step, with the collectives in it, or none of it.
        if mpi_ops.is_initialized() and has_company() and model.jit_compile:
            model.jit_compile = False
            if mpi_ops.rank() == 0:
                warnings.warn(NO_XLA, stacklevel=2)
        averaging = averaging_of(getattr(model, "optimizer", None))
        if vars(model).get("_horovod_traced_with") is not averaging:  # wrapped since the last fit
            vars(model)["_horovod_traced_with"] = averaging
            model.train_function = None
        if model.train_function is None:
            for weight in weights_of(model):
                set_taped(weight, None)
        return make_train_function(model, *args, **kwargs)

    model_class.make_train_function = wrapper
