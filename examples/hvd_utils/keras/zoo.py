"""The models of keras.applications, and the input that each of them expects."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType

import keras
import numpy as np

BUILDERS = {
    title.lower(): builder
    for title, builder in inspect.getmembers(keras.applications, inspect.isfunction)
}


def family_of(name: str) -> ModuleType:
    """The module that has the model's preprocess_input, and any layers of its own."""
    return sys.modules[BUILDERS[name].__module__]


def normalisation_of(preprocess: Callable) -> dict:
    """For the checkpoint: how the function shifts, scales and reorders red, green and blue."""
    black_and_primaries = np.vstack([np.zeros(3), 255 * np.eye(3)]).astype(np.float32)
    black, *primaries = np.asarray(preprocess(black_and_primaries[None, None]))[0, 0]
    changes = np.array(primaries) - black
    places = np.abs(changes).argmax(axis=1)  # where each colour goes
    deviation = 1 / changes[range(3), places]
    return {
        "mean": -black[places] * deviation,
        "deviation": deviation,
        "channels": np.argsort(places),
    }
