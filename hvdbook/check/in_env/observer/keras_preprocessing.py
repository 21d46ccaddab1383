"""Reports what Keras's preprocessing layers are fitted to, in a model or outside one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdbook.check.in_env.observer import preprocessing
from hvdbook.check.in_env.observer.hooks import Nesting
from hvdbook.check.in_env.observer.recorder import VARIABLES, Recorder, Step, stack
from hvdbook.wrapping import around

LOOKUPS = ("TextVectorization", "StringLookup", "IntegerLookup")


def state_of(layer: Any) -> dict[str, Any]:
    if hasattr(layer, "get_vocabulary"):
        tokens = layer.get_vocabulary()
        return preprocessing.vocabulary({str(token): id_ for id_, token in enumerate(tokens)})
    if hasattr(layer, "bin_boundaries"):
        return preprocessing.statistics(layer.bin_boundaries)
    return preprocessing.statistics([np.ravel(layer.mean), np.ravel(layer.variance)])


class Fits:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.nesting = Nesting()
        self.layers: dict[str, Any] = {}

    def fit(self, original: Callable, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with self.nesting as is_outermost:
            result = original(layer, *args, **kwargs)
        callers = stack()
        is_by_horovod = any("/horovod/" in file for file, _, _ in callers)
        if is_outermost and not is_by_horovod:
            with self.recorder.carefully(VARIABLES):
                self.layers[layer.name] = layer
                self.recorder.emit("fitted", name=layer.name, stack=callers, **state_of(layer))
        return result

    def create(self, original: Callable, layer: Any, *args: Any, **kwargs: Any) -> None:
        """A lookup layer may be given its vocabulary, which it sets before it can be read."""
        if kwargs.get("vocabulary") is None:
            return original(layer, *args, **kwargs)
        return self.fit(original, layer, *args, **kwargs)

    def after_step(self, _step: Step) -> None:
        """A broadcast may have changed the layers by the second step."""
        if self.recorder.number == 2 and self.recorder.is_news("kept"):
            for name, layer in self.layers.items():
                self.recorder.emit("kept", name=name, values=state_of(layer)["values"])


def observe(keras: Any, recorder: Recorder) -> None:
    fits = Fits(recorder)
    recorder.listeners.append(fits.after_step)
    for name in (*LOOKUPS, "Normalization", "Discretization"):
        around(getattr(keras.layers, name), "adapt", fits.fit)
    for name in LOOKUPS:
        kind = getattr(keras.layers, name)
        around(kind, "set_vocabulary", fits.fit)
        around(kind, "__init__", fits.create)
        kind.__init__.__signature__ = inspect.signature(kind.__init__)  # Keras 3 reads it
