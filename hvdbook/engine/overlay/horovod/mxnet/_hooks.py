"""Replaces a function of MXNet with one that calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable], Callable]:
    """A decorator. The hook gets the original function, and then the caller's arguments."""
    original = getattr(owner, name)

    def install(hook: Callable) -> Callable:
        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, hooked)
        return hook

    return install
