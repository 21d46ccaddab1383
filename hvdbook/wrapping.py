"""Changes the functions of other packages, for the programs that watch over a job's ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """From now on, owner.name(...) calls replacement(the original, ...)."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(wrapper)["autograph_info__"] = None  # or TensorFlow would rewrite it as graph code
    setattr(owner, name, wrapper)


def turn_off_autotuning(tf: Any, iterator_class: type) -> None:
    """A deleted tf.data iterator may wait a minute for its tuner, which looks like a stall."""

    def iterate(original: Callable, iterator: Any, dataset: Any = None, **kwargs: Any) -> None:
        if dataset is not None:
            options = tf.data.Options()
            options.autotune.enabled = False
            dataset = dataset.with_options(options)
        original(iterator, dataset, **kwargs)

    around(iterator_class, "__init__", iterate)
