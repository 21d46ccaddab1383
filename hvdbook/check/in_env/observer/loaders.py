"""Tells a DataLoader's samples apart by what the data set holds for them, such as their paths.

Random augmentation makes a sample's values new each time, but leaves that as it is.
"""

from __future__ import annotations

import bisect
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hvdbook.check.in_env.observer import digests
from hvdbook.check.in_env.observer.hooks import around, leaves
from hvdbook.check.in_env.observer.recorder import INPUTS, Recorder

FEWEST_NUMBERS = 16  # an array with fewer may be a label, which does not identify a sample
TEXT = (str, os.PathLike)


def identity_of(dataset: Any, index: int) -> bytes:
    """Nothing, unless the data set has a list or an array with an entry for each sample."""
    if isinstance(dataset, Subset):
        return identity_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        return identity_in_a_part(dataset, index)
    attributes = list(getattr(dataset, "__dict__", {}).values())
    columns = [each for each in attributes if has_rows(each) and len(each) == len(dataset)]
    entries = [column[index] for column in columns]
    parts = [str(text).encode(errors="replace") for text in leaves(entries, TEXT)]
    for entry in entries:
        array = entry.numpy() if isinstance(entry, torch.Tensor) and entry.is_cpu else entry
        if isinstance(array, np.ndarray) and array.size >= FEWEST_NUMBERS:
            parts.append(digests.bytes_of(array))
    # Each rank may have the same names in a folder of its own.
    settings = [each for each in attributes if isinstance(each, (*TEXT, int))]
    return b"|".join([*parts, ascii(settings).encode()]) if parts else b""


def identity_in_a_part(dataset: ConcatDataset, index: int) -> bytes:
    """Includes the part's number, since a script may repeat a data set on purpose."""
    part = bisect.bisect_right(dataset.cumulative_sizes, index)
    start = dataset.cumulative_sizes[part - 1] if part else 0
    identity = identity_of(dataset.datasets[part], index - start)
    return b"%d|%s" % (part, identity) if identity else b""


def has_rows(value: Any) -> bool:
    is_an_array = isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim > 0
    return is_an_array or isinstance(value, (list, tuple))


class Loaders:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.latest = b""  # the digests of the batch that was last handed out
        around(_BaseDataLoaderIter, "_next_index", self.next_index)
        around(_BaseDataLoaderIter, "__next__", self.next_batch)
        around(_BaseDataLoaderIter, "_reset", self.reset)

    def take(self) -> bytes:
        latest, self.latest = self.latest, b""
        return latest

    def ordered_by(self, iterator: Any) -> deque:
        """The indices of the batches that its workers have been asked for."""
        return vars(iterator).setdefault("_ordered_batches", deque())

    def reset(self, original: Callable, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        self.ordered_by(iterator).clear()
        return original(iterator, *args, **kwargs)

    def next_index(self, original: Callable, iterator: Any) -> Any:
        indices = original(iterator)
        self.ordered_by(iterator).append(indices)
        return indices

    def next_batch(self, original: Callable, iterator: Any) -> Any:
        batch = original(iterator)
        self.latest = b""
        ordered = self.ordered_by(iterator)
        indices = ordered.popleft() if ordered else None
        if isinstance(indices, list) and all(isinstance(index, int) for index in indices):
            with self.recorder.carefully(INPUTS):
                identities = [identity_of(iterator._dataset, index) for index in indices]
                if all(identities):
                    self.latest = b"".join(map(digests.of_bytes, identities))
        return batch
