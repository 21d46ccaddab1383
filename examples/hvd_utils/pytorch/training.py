"""Small steps of a training loop, in a form that is right on any build of Horovod."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from hvd_utils import ranks
from hvd_utils.arrays import arrays_of, count_samples, take


class ArrayDataset(Dataset):
    """A tuple or a dictionary of arrays, as a data set whose samples have the same structure."""

    def __init__(self, split: Any):
        self.split = split

    def __len__(self) -> int:
        return count_samples(self.split)

    def __getitem__(self, index: int) -> Any:
        return take(self.split, index)

    def __getitems__(self, indices: np.ndarray) -> list:
        """A DataLoader prefers this. It is faster than fetching each sample alone."""
        return samples_of(take(self.split, indices))


def samples_of(batch: Any) -> list:
    if isinstance(batch, Mapping):
        return [dict(zip(batch, values)) for values in samples_of(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(samples_of, batch)))
    is_numeric = isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc"
    return list(torch.from_numpy(batch) if is_numeric else batch)


def as_dataset(split: Any) -> Dataset:
    """A split that is a data set already stays as it is."""
    return ArrayDataset(split) if arrays_of(split) else split


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors of a batch, which may be inside lists and dictionaries."""
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, Mapping):
        return {name: to_device(part, device) for name, part in batch.items()}
    if isinstance(batch, (list, tuple)):
        return [to_device(part, device) for part in batch]
    return batch


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Wait for the allreduce. In a stock Horovod, it is still running after backward()."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # otherwise step() would average again
            yield
    else:  # an optimizer that is not Horovod's
        yield


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of all weights and buffers, in types that a stock Horovod can broadcast."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def weights_of(model: nn.Module) -> Iterator[np.ndarray]:
    for weight in model.parameters():
        yield weight.detach().cpu().to(torch.promote_types(weight.dtype, torch.float32)).numpy()


def average_statistics(model: nn.Module) -> None:
    """BatchNorm's running statistics have no gradients, so they need their own average."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            ranks.backend().allreduce_(buffer, name=name)


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """Load the state, and keep the settings that the flags have given the optimizer.

    A stock Horovod's broadcast_optimizer_state is avoided, because it takes an extra step.
    """
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
