"""The state that a layer holds outside its weights: a vocabulary, bins, or what it saves itself."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from horovod.tensorflow._wire import as_tf

STATE_METHODS = {"save_own_variables", "load_own_variables", "finalize_state"}
# A table never changes, and a commit should not read a large one again.
vocabularies: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def is_of_keras(its_class: type) -> bool:
    return its_class.__module__.startswith(("keras.", "tf_keras."))


def layers_of(model: Any) -> list:
    """The model, and the layers in it at any depth."""
    return list(model._flatten_layers()) if hasattr(model, "_flatten_layers") else [model]


def is_lookup(layer: Any) -> bool:
    return hasattr(layer, "lookup_table") and hasattr(layer, "set_vocabulary")


def has_bins(layer: Any) -> bool:
    return hasattr(layer, "bin_boundaries")


def keeps_its_own_state(layer: Any) -> bool:
    users_classes = [each for each in type(layer).__mro__ if not is_of_keras(each)]
    is_layer = hasattr(layer, "_flatten_layers")
    return is_layer and any(STATE_METHODS & vars(each).keys() for each in users_classes)


def with_state(models: list, local: Collection = ()) -> list:
    def is_shared(layer: Any) -> bool:
        weights = [as_tf(each) for each in layer.weights] if local and layer.built else []
        return not any(isinstance(each, tf.Variable) and each.ref() in local for each in weights)

    return [
        layer
        for model in models
        for layer in layers_of(model)
        if (is_lookup(layer) or has_bins(layer) or keeps_its_own_state(layer)) and is_shared(layer)
    ]


def state_of(layer: Any) -> bytes | None:
    """Pickled, so that it is a copy and can be compared. None if the layer has no state yet."""
    if is_lookup(layer):
        return vocabulary_of(layer)
    if has_bins(layer):
        bins = layer.bin_boundaries
        return None if bins is None else pickle.dumps([float(each) for each in bins])
    if not layer.built:
        return None
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    values = {key: each.numpy() if hasattr(each, "numpy") else each for key, each in store.items()}
    return pickle.dumps(values)


def vocabulary_of(layer: Any) -> bytes | None:
    table = layer.lookup_table
    if not table.size():
        return None
    if table not in vocabularies:
        vocabularies[table] = pickle.dumps(layer.get_vocabulary())
    weights = layer.idf_weights_const.numpy() if layer.output_mode == "tf_idf" else None
    return pickle.dumps((vocabularies[table], weights))


def load_state(layer: Any, state: Any) -> None:
    if is_lookup(layer):
        tokens, weights = pickle.loads(state[0]), state[1]
        layer.set_vocabulary(tokens, None if weights is None else weights[: len(tokens)])
    elif has_bins(layer):
        layer.bin_boundaries = state
    elif layer.built:
        layer.load_own_variables(state)
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()


def load_states(models: list, layers: list, states: list[bytes | None]) -> None:
    changed = [
        (layer, state)
        for layer, state in zip(layers, states)
        if state is not None and state != state_of(layer)
    ]
    for layer, state in changed:
        load_state(layer, pickle.loads(state))
    if changed:
        for model in models:
            trace_again(model)


def trace_again(model: Any) -> None:
    """A traced step holds the old state as constants. fit() may be about to call the step."""
    for step in ("train", "test", "predict"):
        if getattr(model, f"{step}_function", None) is not None:
            getattr(model, f"make_{step}_function")(force=True)
