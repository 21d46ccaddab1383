"""Copies the next batch to the GPU while this one trains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor


def prefetch(loader: Iterable, device: torch.device) -> Iterable:
    """The loader's batches, which are lists of tensors, on the device."""
    return one_ahead(iter(loader), device) if device.type == "cuda" else loader


def one_ahead(batches: Iterator, device: torch.device) -> Iterator[list[Tensor]]:
    ahead = start_copy(next(batches, []), device)
    while ahead:
        batch = finish_copy(ahead, device)
        ahead = start_copy(next(batches, []), device)
        yield batch


def start_copy(batch: list[Tensor], device: torch.device) -> list[Tensor]:
    with torch.cuda.stream(copy_stream(device)):
        return [tensor.to(device, non_blocking=True) for tensor in batch]


def finish_copy(batch: list[Tensor], device: torch.device) -> list[Tensor]:
    """Only the GPU waits for the copy, and the program goes on."""
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(copy_stream(device))
    for tensor in batch:
        tensor.record_stream(computing)  # or a later copy could reuse its memory too soon
    return batch


@cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the whole run, as each stream has its own pool of memory."""
    return torch.cuda.Stream(device)
