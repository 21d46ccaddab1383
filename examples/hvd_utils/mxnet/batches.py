"""Makes batches of any structure: arrays, which may be inside tuples and dictionaries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon.data import Dataset
from mxnet.ndarray import NDArray

from hvd_utils.arrays import arrays_of, count_samples, take


class ArrayDataset(Dataset):
    """A tuple or a dictionary of arrays, as a data set whose samples have the same structure."""

    def __init__(self, split: Any):
        self.split = split

    def __len__(self) -> int:
        return count_samples(self.split)

    def __getitem__(self, index: int) -> Any:
        return take(self.split, index)


def as_dataset(split: Any) -> Dataset:
    """A split that is a data set already stays as it is."""
    return ArrayDataset(split) if arrays_of(split) else split


def stack(samples: list) -> Any:
    """A batchify_fn. Gluon's own cannot stack dictionaries."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {name: stack([sample[name] for sample in samples]) for name in first}
    if isinstance(first, tuple):
        return [stack(list(parts)) for parts in zip(*samples)]
    return mx.nd.stack(*samples) if isinstance(first, NDArray) else np.array(samples)


def to_device(batch: Any, device: mx.Context) -> Any:
    """NumPy's numbers become float32, which MXNet expects of labels too."""
    if isinstance(batch, NDArray):
        return batch.as_in_context(device)
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        return mx.nd.array(batch, device)
    if isinstance(batch, Mapping):
        return {name: to_device(part, device) for name, part in batch.items()}
    if isinstance(batch, (list, tuple)):
        return [to_device(part, device) for part in batch]
    return batch
