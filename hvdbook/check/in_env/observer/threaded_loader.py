"""Observes the loader of the ImageNet scripts for Keras and MXNet, which augments each image."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from hvdbook.check.in_env.observer.identities import Identities
from hvdbook.check.in_env.observer.recorder import INPUTS, Recorder, Samples, stack
from hvdbook.wrapping import around


def observe(module: ModuleType, recorder: Recorder) -> None:
    identities = Identities(lambda _: None, np.ndarray)
    keys_of: dict[int, list] = {}

    def read_batch(original: Callable, loader: Any, keys: Any) -> Any:
        batch = original(loader, keys)
        keys_of[id(batch)] = list(keys)
        return batch

    def iterate(original: Callable, loader: Any) -> Iterator:
        for batch in original(loader):
            keys = keys_of.pop(id(batch), [])
            is_for_training = keys and isinstance(keys[0], tuple)
            with recorder.carefully(INPUTS):
                if is_for_training and (found := identities.of_batch(loader.dataset, keys)):
                    recorder.add_samples("loader/", Samples(found), stack())
            yield batch

    around(module.ThreadedLoader, "read_batch", read_batch)
    around(module.ThreadedLoader, "__iter__", iterate)
