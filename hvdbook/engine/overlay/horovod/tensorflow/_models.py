"""What Horovod needs of a model and its optimizers, under Keras 2 and under Keras 3."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from horovod.tensorflow import _layers, _normalization, _optimizers, mpi_ops
from horovod.tensorflow._gradients import set_taped
from horovod.tensorflow._ranks import is_distributed
from horovod.tensorflow._wire import as_tf
from horovod.tensorflow.functions import allgather_object, broadcast_object, broadcast_variables
from horovod.tensorflow.sync_batch_norm import span_the_ranks

NO_XLA = (
    "Horovod's collectives cannot be compiled by XLA, so this model trains with jit_compile=False. "
    "Give that to compile() to hide this notice."
)
UNLIKE = (
    "The ranks have different {}, so the root's cannot be broadcast. "
    "Build the same model on all ranks, and build its optimizer for the same variables."
)
CONTAINERS = (list, tuple, dict)


def is_variable(value: Any) -> bool:
    return isinstance(as_tf(value), tf.Variable)


def weights_of(model: Any) -> list:
    """Without the seeds of dropout, which should differ between the ranks."""
    try:
        weights = model.weights if hasattr(type(model), "weights") else model.variables
    except ValueError:  # Keras 2's model has not been built
        return []
    return [each for each in weights if is_variable(each)]  # a vocabulary is none


def shared_weights(model: Any, local: Collection[Any] = ()) -> list:
    return [weight for weight in weights_of(model) if as_tf(weight).ref() not in local]


def optimizers_of(model: Any) -> dict[str, Any]:
    """The one given to compile(), and those that a custom train_step keeps, each by its place."""
    found = {}
    for number, layer in enumerate(_layers.layers_of(model)):
        for name, value in vars(layer).items():
            if name.startswith("_self_"):  # TensorFlow's lists of the other attributes
                continue
            members = value.values() if isinstance(value, dict) else value
            for place, each in enumerate(members if isinstance(value, CONTAINERS) else [value]):
                if _optimizers.is_optimizer(each):
                    found[f"{number}.{name}.{place}"] = each
    return found


def shapes_agree(variables: list) -> bool:
    shapes = [tuple(as_tf(variable).shape) for variable in variables]
    return all(each == shapes for each in allgather_object(shapes))


def broadcast_alike(variables: list, root_rank: int, what: str) -> None:
    if not shapes_agree(variables):
        raise ValueError(UNLIKE.format(what))
    broadcast_variables(variables, root_rank)


def broadcast_layers(models: list, root_rank: int, local: Collection = ()) -> None:
    """Sends what the layers hold outside their weights."""
    layers = _layers.with_state(models, local)
    if len(set(allgather_object(len(layers)))) > 1:
        raise ValueError(UNLIKE.format("layers"))
    if not layers:
        return
    states = broadcast_object([_layers.state_of(layer) for layer in layers], root_rank)
    refusal = ""
    try:
        _layers.load_states(models, layers, states)
    except (ValueError, RuntimeError) as error:  # as for a one-hot vocabulary of another size
        refusal = f"Rank {mpi_ops.rank()} cannot take the state of the root's layers: {error}"
    for each in filter(None, allgather_object(refusal)):
        raise ValueError(each)


def broadcast_optimizers(optimizers: dict[str, Any], weights: list, root_rank: int) -> None:
    """A part of the model that was loaded on one rank may have an optimizer only there."""
    on_all_ranks = set.intersection(*allgather_object(set(optimizers)))
    for place in sorted(on_all_ranks):
        optimizer = optimizers[place]
        _optimizers.build_like_the_others(optimizer, weights)
        counts_in_python = all(allgather_object(_optimizers.counts_in_python(optimizer)))
        broadcast_alike(_optimizers.state_of(optimizer), root_rank, "optimizer variables")
        if counts_in_python:
            _optimizers.correct_the_count(optimizer)


def broadcast_model(model: Any, root_rank: int, local: Collection = ()) -> None:
    broadcast_layers([model], root_rank, local)
    broadcast_alike(shared_weights(model, local), root_rank, "weights")
    broadcast_optimizers(optimizers_of(model), weights_of(model), root_rank)


def prepare(keras: Any) -> None:
    """A script may train with another Keras than tf.keras, so the wrap prepares that one too."""
    prepare_training(keras.Model)
    _normalization.follow_the_variables(keras.layers.Normalization)
    span_the_ranks(keras.layers.BatchNormalization)


@functools.cache
def prepare_training(model_class: Any) -> None:
    """Steps in where Keras makes the training step of a model."""
    make_train_function = model_class.make_train_function

    @functools.wraps(make_train_function)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras compiles the whole step, with the collectives in it, or none of it.
        if is_distributed() and model.jit_compile:
            model.jit_compile = False
            if mpi_ops.rank() == 0:
                warnings.warn(NO_XLA, stacklevel=2)
        averaging = _optimizers.averaging_of(getattr(model, "optimizer", None))
        if vars(model).get("_horovod_traced_with") is not averaging:  # wrapped since the last fit
            vars(model)["_horovod_traced_with"] = averaging
            model.train_function = None
        if model.train_function is None:
            for weight in weights_of(model):
                set_taped(as_tf(weight), None)
        return make_train_function(model, *args, **kwargs)

    model_class.make_train_function = wrapper
