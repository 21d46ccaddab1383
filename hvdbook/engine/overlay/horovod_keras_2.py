"""Under TF_USE_LEGACY_KERAS=1, makes `import keras` give Keras 2, as `tf.keras` does.

Keras 2's package is now called tf_keras. A script may import Keras before Horovod, so
horovod_keras_2.pth imports this module when Python starts. The variable is read at each import,
as a script may set it for itself.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

# Modules of older releases, whose classes are all in keras.layers.
OLD_MODULES = "advanced_activations embeddings merge noise normalization recurrent wrappers"
MERGED_INTO_LAYERS = {f"layers.{name}" for name in OLD_MODULES.split()}


def is_wanted() -> bool:
    """A Keras 3 that is already imported must go on finding its own modules."""
    is_chosen = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return is_chosen and sys.modules.get("keras") in (None, sys.modules.get("tf_keras"))


def locate(name: str) -> ModuleSpec | None:
    """Finds a module's file, and imports nothing."""
    parent, _, _ = name.rpartition(".")
    if not parent:
        return PathFinder.find_spec(name)
    package = locate(parent)
    folders = package.submodule_search_locations if package else None
    return PathFinder.find_spec(name, list(folders)) if folders else None


class Alias:
    """A loader that answers with another module."""

    def __init__(self, real_name: str) -> None:
        self.real_name = real_name

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: object) -> None:
        sys.modules[vars(placeholder)["__name__"]] = importlib.import_module(self.real_name)


class Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package not in ("keras", "tf_keras") or not is_wanted():
            return None
        if rest in MERGED_INTO_LAYERS:
            rest = "layers"
        # Keras 2.13 moved modules that old scripts import, such as utils.np_utils, into `src`.
        real = locate(f"tf_keras{dot}{rest}") or locate(f"tf_keras.src{dot}{rest}")
        if real is None or real.name == name:
            return None
        loader = Alias(real.name)  # no importlib.abc.Loader, whose import would slow every start
        return ModuleSpec(name, loader, origin=real.origin)  # type: ignore[arg-type]


sys.meta_path.insert(0, Finder())
