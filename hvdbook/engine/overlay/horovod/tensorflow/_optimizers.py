"""The state of Keras's optimizers: those of Keras 3, of Keras 2, and its legacy ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from horovod.tensorflow._wire import as_tf
from horovod.tensorflow.functions import allgather_object


def is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "apply_gradients") and hasattr(type(value), "get_config")


def is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_create_all_weights")


def innermost(optimizer: Any) -> Any:
    """Without a LossScaleOptimizer around it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def parts_of(optimizer: Any) -> list:
    """The optimizer, and those inside it if it is a MultiOptimizer."""
    optimizer = innermost(optimizer)
    return [optimizer, *getattr(optimizer, "optimizers", [])]


def averaging_of(optimizer: Any) -> Any:
    """What DistributedOptimizer has added to it, or None."""
    return getattr(innermost(optimizer), "_horovod", None)


def variables_of(optimizer: Any) -> list:
    variables = optimizer.variables
    return [as_tf(variable) for variable in (variables() if callable(variables) else variables)]


def state_of(optimizer: Any) -> list:
    """Keras 2 leaves its learning rate, its loss scale and Nadam's product out of `variables`."""
    inner = innermost(optimizer)
    attributes = [as_tf(value) for _, value in sorted(vars(inner).items())]
    if is_legacy(inner) and "learning_rate" in inner._hyper and tf.executing_eagerly():
        attributes.append(inner.learning_rate)  # which makes its variable
    loss_scale = getattr(getattr(optimizer, "_loss_scale", None), "_weights", {})
    state = [*variables_of(optimizer), *attributes, *loss_scale.values()]
    return list({id(each): each for each in state if isinstance(each, tf.Variable)}.values())


def counts_in_python(optimizer: Any) -> bool:
    """Keras 2's Nadam counts the steps of eager code in a plain number too."""
    count = getattr(innermost(optimizer), "_u_product_counter", None)
    return count is not None and count == int(optimizer.iterations) + 1


def correct_the_count(optimizer: Any) -> None:
    innermost(optimizer)._u_product_counter = int(optimizer.iterations) + 1


def has_been_built(optimizer: Any) -> bool:
    optimizer = innermost(optimizer)
    if is_legacy(optimizer):
        return bool(variables_of(optimizer))
    return getattr(optimizer, "built", False) or getattr(optimizer, "_built", False)


def builder_of(optimizer: Any) -> tuple[Any, str]:
    """The object and the name of the method that makes the optimizer's variables."""
    if hasattr(optimizer, "_loss_scale"):  # Keras 2's LossScaleOptimizer leaves it to the inner one
        optimizer = innermost(optimizer)
    return optimizer, "_create_all_weights" if is_legacy(optimizer) else "build"


def places_of_the_trained(optimizer: Any, weights: list) -> list[int]:
    """Where in `weights` the variables are that the optimizer was built for."""
    optimizer = innermost(optimizer)
    if hasattr(optimizer, "_trainable_variables_indices"):  # Keras 3
        keys = [as_tf(variable)._unique_id for variable in optimizer._trainable_variables]
    else:
        keys = list(optimizer._slots if is_legacy(optimizer) else optimizer._index_dict)
    place_of = {as_tf(weight)._unique_id: place for place, weight in enumerate(weights)}
    return [place_of[key] for key in keys if key in place_of]


def build_like_the_others(optimizer: Any, weights: list) -> None:
    """One rank's optimizer may have been built and another's not, as after a resume."""
    mine = places_of_the_trained(optimizer, weights) if has_been_built(optimizer) else None
    built = [places for places in allgather_object(mine) if places is not None]
    if built and mine is None:
        getattr(*builder_of(optimizer))([weights[place] for place in built[0]])


def is_watched(optimizer: Any) -> bool:
    """Whether after_building() has been called for it."""
    owner, name = builder_of(optimizer)
    return name in vars(owner)


def created_at_once(create: Callable[..., Any], initial_value: Any = None, **options: Any) -> Any:
    """A tf.function would give the variable its value only as the first step runs."""
    if tf.is_symbolic_tensor(initial_value):
        initial_value = tf.get_static_value(initial_value)
    with tf.init_scope():
        return create(initial_value=initial_value, **options)


def after_building(optimizer: Any, action: Callable[[], None]) -> None:
    """Calls the action when the optimizer has made variables, before any step changes them."""
    owner, name = builder_of(optimizer)
    build = getattr(owner, name)

    @tf.autograph.experimental.do_not_convert
    def build_and_act(*args: Any, **kwargs: Any) -> None:
        with tf.variable_creator_scope(created_at_once):
            build(*args, **kwargs)
        with tf.init_scope():
            action()

    vars(owner)[name] = build_and_act
