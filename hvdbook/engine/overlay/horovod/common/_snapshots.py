"""Copies of an elastic state's values, for going back to a commit and for other workers.

A copy refers to the live model and optimizer, and holds no copy of those: a scheduler that came
back with its own optimizer would no longer steer the real one.
"""

from __future__ import annotations

import functools
import io
import pickle
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

Values = dict[str, Any]
CODE = (type, types.FunctionType)
CONTAINERS = (list, deque, dict, set)
REUSE = ("reuse",)  # a key that no live object has


class Writer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, values: Values, live: dict, keeps_code: bool) -> None:
        super().__init__(file)
        self.names = {id(value): name for name, value in values.items()}
        self.live = live
        self.keys = {id(value): key for key, value in live.items()} | {id(reuse): REUSE}
        self.keeps_code = keeps_code

    def persistent_id(self, obj: Any) -> Any:
        if self.keeps_code and isinstance(obj, CODE) and obj is not reuse:
            self.live[id(obj)] = obj  # loading a class would redefine it
            return id(obj)
        return self.keys.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        """Has pickle set a value's state on the object that the script already has."""
        if id(obj) in self.names and (recipe := recipe_that_starts_empty(obj)):
            make, arguments, state = recipe
            return reuse, (self.names[id(obj)], make, arguments), state
        return super().reducer_override(obj)


class Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, targets: Values, live: dict) -> None:
        super().__init__(io.BytesIO(pickled))
        self.live = live | {REUSE: functools.partial(reuse, dict(targets))}

    def persistent_load(self, key: Any) -> Any:
        return self.live[key]


def recipe_that_starts_empty(obj: Any) -> tuple | None:
    """How pickle makes an object, if all of its contents come afterwards, as its state."""
    if isinstance(obj, (*CODE, *CONTAINERS, types.ModuleType)):
        return None
    recipe = obj.__reduce_ex__(4)
    if isinstance(recipe, str) or len(recipe) < 3 or recipe[2] is None:
        return None
    return recipe[:3] if all(argument is type(obj) for argument in recipe[1]) else None


def reuse(targets: Values, name: str, make: Callable, arguments: tuple) -> Any:
    empty, target = make(*arguments), targets.get(name)
    if not is_alike(target, empty):
        return empty
    for other in [other for other in targets if targets[other] is target]:
        del targets[other]  # one object cannot take two values
    return target


def is_alike(target: Any, source: Any) -> bool:
    """A class of the script's own arrives from another rank as a new class of the same name."""
    return type(target).__qualname__ == type(source).__qualname__


def dump(values: Values, live: dict, keeps_code: bool = False) -> bytes:
    file = io.BytesIO()
    Writer(file, values, live, keeps_code).dump(values)
    return file.getvalue()


class Snapshot:
    def __init__(self, values: Values, live: Values) -> None:
        self.values = dict(values)
        self.live: dict = dict(live)
        self.pickled = dump(values, self.live, keeps_code=True)

    def load(self) -> Values:
        return Reader(self.pickled, self.values, self.live).load()


def broadcast(values: Values, live: Values, broadcast_object: Callable, rank: int) -> Values:
    if rank == 0:
        broadcast_object(lazily_dumped(values, live))
        return values
    return Reader(broadcast_object(None), values, live).load()


def lazily_dumped(values: Values, live: Values) -> Any:
    """Becomes bytes inside broadcast_object, which tells the other ranks if that fails."""

    class Dump:
        def __reduce__(self) -> tuple:
            return bytes, (dump(values, live),)

    return Dump()


def refill_all(targets: Values, sources: Values, refill: Callable[[Any, Any], Any]) -> Values:
    """Keeps each object that can take the new contents, as the script may have a name for it."""
    refilled: set[int] = set()
    values = {}
    for name, source in sources.items():
        target = targets.get(name)
        is_free = target is not source and id(target) not in refilled
        values[name] = refill(target, source) if is_free else source
        refilled.add(id(target))
    return values


def refill(target: Any, source: Any) -> Any:
    """Returns the target with the source's contents, or else the source."""
    if not is_alike(target, source):
        return source
    if isinstance(target, np.ndarray):
        fits = (target.shape, target.dtype) == (source.shape, source.dtype)
        is_a_part = isinstance(target.base, np.ndarray) and target.base.size > target.size
        if is_a_part or not (fits and target.flags.writeable):
            return source
        target[...] = source
        return target
    if not isinstance(target, CONTAINERS):
        return source
    target.clear()
    if isinstance(target, (list, deque)):
        target.extend(source)
    else:
        target.update(source)
    if hasattr(target, "__dict__"):
        vars(target).update(vars(source))
    return target
