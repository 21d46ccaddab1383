"""Copies the next batch to the GPU while this one trains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvd_utils.pytorch.training import to_device


def prefetch(loader: Iterable, device: torch.device) -> Iterable:
    """The loader's batches on the device. Their tensors may be inside lists and dictionaries."""
    return one_ahead(iter(loader), device) if device.type == "cuda" else loader


def one_ahead(batches: Iterator, device: torch.device) -> Iterator:
    ahead = start_copy(next(batches, None), device)
    while ahead is not None:
        batch = finish_copy(ahead, device)
        ahead = start_copy(next(batches, None), device)
        yield batch


def start_copy(batch: Any, device: torch.device) -> Any:
    with torch.cuda.stream(copy_stream(device)):
        return to_device(batch, device)


def finish_copy(batch: Any, device: torch.device) -> Any:
    """Only the GPU waits for the copy, and the program goes on."""
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(copy_stream(device))
    for tensor in tensors_in(batch):
        tensor.record_stream(computing)  # or a later copy could reuse its memory too soon
    return batch


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, (list, dict)):
        for part in batch.values() if isinstance(batch, dict) else batch:
            yield from tensors_in(part)


@cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the whole run, as each stream has its own pool of memory."""
    return torch.cuda.Stream(device)
