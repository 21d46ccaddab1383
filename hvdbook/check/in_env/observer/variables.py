"""Walks through the script's own variables, and through what they hold."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from hvdbook.check.in_env.observer.names import Named
from hvdbook.check.places import is_the_users

DEEPEST = 6  # enough for loader.dataset.transform.transforms[1].mean
MOST_PARTS = 64  # of one list or dictionary
MOST_VALUES = 10_000


def is_of_a_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not (file and is_the_users((file, 0, "")))


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the script's code, as a property or a __getattr__ could do anything."""
    kind = type(value)
    if issubclass(kind, dict):
        for key, part in itertools.islice(list(dict.items(value)), MOST_PARTS):
            yield f"[{key!r}]" if isinstance(key, (str, int)) else "[...]", part
    elif kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        for index, part in enumerate(value[:MOST_PARTS]):
            yield f"[{index}]", part
    elif kind.__dictoffset__ and not issubclass(kind, (type, type(inspect), type(parts_of))):
        with contextlib.suppress(AttributeError, TypeError):  # a compiled class, or a proxy
            for name, part in list(object.__getattribute__(value, "__dict__").items()):
                if name == "_modules" or not (name.startswith("_") and is_of_a_library(kind)):
                    yield f".{name}", part


def variables() -> Iterator[tuple[str, Any]]:
    """Each value once, under its shortest name, such as `trainer.ema`."""
    waiting: deque[tuple[str, Any, int]] = deque()
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_the_users((frame.f_code.co_filename, 0, "")):
            names = {**frame.f_globals, **frame.f_locals}
            waiting.extend((name, names[name], 0) for name in names if not name.startswith("__"))
    seen: dict[int, Any] = {}  # held, so that no id is used again
    while waiting and len(seen) < MOST_VALUES:
        name, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield name, value
        if depth < DEEPEST:
            waiting.extend((name + suffix, part, depth + 1) for suffix, part in parts_of(value))


def copies_of(trained: list[Named], tensors_of: Callable[[Any], list]) -> dict[str, list[Named]]:
    """Finds what has tensors of the trained ones' shapes, such as an EMA of the model."""
    shapes = Counter(tuple(tensor.shape) for tensor, _ in trained)
    copies = {}
    for name, value in variables():
        tensors = tensors_of(value)
        if tensors and shapes - Counter(tuple(each.shape) for each in tensors) == Counter():
            copies[name] = [(tensor, f"{name}[{place}]") for place, tensor in enumerate(tensors)]
    return copies
