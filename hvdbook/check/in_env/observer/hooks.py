"""Helpers that hook into other packages' code."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hvdbook.wrapping import around

DEEPEST_BATCH = 4  # levels of lists, dictionaries and objects


class ImportWatcher:
    """A sys.meta_path hook. Other finders locate the module, and this acts after its import."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.action = action
        self.is_asking_the_others = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_asking_the_others:
            return None
        self.is_asking_the_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_asking_the_others = False
        if spec and spec.loader:
            around(spec.loader, "exec_module", self.run_and_act)
        return spec

    def run_and_act(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        # One loader may serve many modules, and `keras` may be only another name for `tf_keras`.
        if module.__name__ == self.name == sys.modules[self.name].__name__:
            self.action(module)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    sys.meta_path.insert(0, ImportWatcher(name, action))


def with_arguments(function: Callable, args: tuple, kwargs: dict, **changes: Any) -> Any:
    """Calls the function with other values for these arguments, if the caller has given them."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.arguments.update({name: changes[name] for name in changes.keys() & call.arguments.keys()})
    return function(*call.args, **call.kwargs)


class Nesting(threading.local):
    """Tells a call of a whole model from the calls of its layers."""

    depth = 0

    def __enter__(self) -> bool:
        self.depth += 1
        return self.depth == 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


def leaves(value: Any, kind: Any, depth: int = DEEPEST_BATCH) -> Iterator[Any]:
    """The tensors in a batch, whether it is a tuple, a dictionary or an object of the user's."""
    if isinstance(value, kind):
        yield value
        return
    if isinstance(value, Mapping):
        parts = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, (list, tuple)):
        parts = list(value)
    else:
        parts = [] if callable(value) else list(getattr(value, "__dict__", {}).values())
    for part in parts if depth else ():
        yield from leaves(part, kind, depth - 1)
