"""Tells a data set's samples apart by what it holds for them, such as their paths.

Augmentation and mixup make a sample's values new each time, but leave that as it is.
"""

from __future__ import annotations

import bisect
import numbers
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hvdbook.check.in_env.observer import digests
from hvdbook.check.in_env.observer.hooks import leaves
from hvdbook.check.in_env.observer.variables import parts_of

FEWEST_INTEGERS, FEWEST_FLOATS = 16, 2  # an entry with fewer may be a label
DEEPEST = 4  # levels of data sets and tuples around the columns
TEXT = (str, bytes, os.PathLike)


def index_in(key: Any) -> int:
    """A sampler may add something to the index, as in (index, epoch)."""
    index = key[0] if isinstance(key, tuple) else key
    if not isinstance(index, numbers.Integral):
        raise LookupError(key)
    return int(index)


class Identities:
    def __init__(self, as_array: Callable[[Any], np.ndarray | None], tensor: type) -> None:
        self.as_array = as_array
        self.columns: Any = (np.ndarray, tensor)

    def of_batch(self, dataset: Any, keys: Iterable) -> bytes:
        """Nothing, unless the data set has a list or an array with an entry for each sample."""
        try:
            identities = [self.of_sample(dataset, index_in(key)) for key in keys]
        except (LookupError, TypeError):  # an unusual key, or a data set without a length
            return b""
        return b"".join(map(digests.of_bytes, identities)) if all(identities) else b""

    def of_sample(self, dataset: Any, index: int, depth: int = DEEPEST) -> bytes:
        attributes = getattr(dataset, "__dict__", {})
        if "cumulative_sizes" in attributes:  # a ConcatDataset
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            start = dataset.cumulative_sizes[part - 1] if part else 0
            identity = self.of_sample(dataset.datasets[part], index - start, depth)
            # With the part's number, since a script may repeat a data set on purpose.
            return b"%d|%s" % (part, identity) if identity else b""
        for whole, chosen in (("dataset", "indices"), ("_dataset", "_indices")):  # a subset
            if whole in attributes and chosen in attributes:
                return self.of_sample(attributes[whole], int(attributes[chosen][index]), depth)
        held = [dataset] if isinstance(dataset, (list, *self.columns)) else attributes.values()
        parts = [self.of_holder(each, len(dataset), index, depth) for each in held]
        # Each rank may have the same names in a folder of its own.
        folders = [each for each in attributes.values() if isinstance(each, TEXT)]
        return b"|".join([*parts, ascii(folders).encode()]) if any(parts) else b""

    def of_holder(self, value: Any, count: int, index: int, depth: int) -> bytes:
        if isinstance(value, self.columns):
            is_a_column = value.shape[:1] == (count,)
            return self.of_entry(value[index]) if is_a_column else b""
        if isinstance(value, (list, tuple)) and len(value) == count:
            return self.of_entry(value[index])
        if depth and isinstance(value, (list, tuple, dict)):
            parts = [part for _, part in parts_of(value) if not isinstance(part, TEXT)]
            return b"".join(self.of_holder(part, count, index, depth - 1) for part in parts)
        is_a_dataset = "Dataset" in str(type(value).__mro__) and hasattr(value, "__len__")
        if depth and is_a_dataset and len(value) == count:
            return self.of_sample(value, index, depth - 1)
        return b""

    def of_entry(self, entry: Any) -> bytes:
        parts = [ascii(text).encode() for text in leaves(entry, TEXT)]
        for column in leaves(entry, self.columns):
            array = column if isinstance(column, np.ndarray) else self.as_array(column)
            if array is None:
                continue
            if array.size >= (FEWEST_FLOATS if array.dtype.kind == "f" else FEWEST_INTEGERS):
                parts.append(digests.bytes_of(array))
        # Numbers alone may be labels. Beside a path, they may choose a clip or an offset.
        numbers_beside = [ascii(each).encode() for each in leaves(entry, numbers.Integral)]
        return b"|".join([*parts, *numbers_beside]) if parts else b""
