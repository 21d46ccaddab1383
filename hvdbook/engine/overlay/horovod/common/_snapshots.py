"""Copies of an elastic state's values, for going back to a commit and for other workers.

A copy refers to the live model and optimizer, and holds no copy of those: a scheduler that came
back with its own optimizer would no longer steer the real one.
"""

from __future__ import annotations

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


class Writer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, live: dict[Any, Any], keeps_code: bool) -> None:
        super().__init__(file)
        self.live = live
        self.keys = {id(value): key for key, value in live.items()}
        self.keeps_code = keeps_code

    def persistent_id(self, obj: Any) -> Any:
        if self.keeps_code and isinstance(obj, CODE):  # loading a class would redefine it
            self.live[id(obj)] = obj
            return id(obj)
        return self.keys.get(id(obj))


class Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, live: dict[Any, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.live = live

    def persistent_load(self, key: Any) -> Any:
        return self.live[key]


def dump(values: Values, live: dict[Any, Any], keeps_code: bool = False) -> bytes:
    file = io.BytesIO()
    Writer(file, live, keeps_code).dump(values)
    return file.getvalue()


class Snapshot:
    def __init__(self, values: Values, live: Values) -> None:
        self.live: dict[Any, Any] = dict(live)
        self.pickled = dump(values, self.live, keeps_code=True)

    def load(self) -> Values:
        return Reader(self.pickled, self.live).load()


def broadcast(values: Values, live: Values, broadcast_object: Callable, rank: int) -> Values:
    if rank == 0:
        broadcast_object(lazily_dumped(values, live))
        return values
    return Reader(broadcast_object(None), live).load()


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
    # A class of the script's own arrives from another rank as a new class of the same name.
    if type(target).__qualname__ != type(source).__qualname__:
        return source
    if isinstance(target, (list, deque)):
        target.clear()
        target.extend(source)
    elif isinstance(target, (dict, set)):
        target.clear()
        target.update(source)
    elif isinstance(target, np.ndarray):
        if (target.shape, target.dtype) != (
            source.shape,
            source.dtype,
        ) or not target.flags.writeable:
            return source
        target[...] = source
    elif not has_only_attributes(type(target)):
        return source
    if hasattr(target, "__dict__"):
        vars(target).clear()
        vars(target).update(vars(source))
    return target


def has_only_attributes(kind: type) -> bool:
    is_plain_python = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return is_plain_python and not has_slots
