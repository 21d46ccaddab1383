"""Tells whether the script has changed a gradient since backward() returned.

A tensor's version is not enough: GradScaler, and a write through `.data`, leave it as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

CHUNK = 1 << 20


class Stamp:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version
        self.checksum: Tensor | None = None

    def seal(self) -> None:
        """Before the script gets to see the tensor."""
        if self.checksum is None:
            self.checksum = checksum(self.tensor)
        self.version = self.tensor._version  # it may share that with another gradient

    def matches(self, tensor: Tensor | None) -> bool:
        """As far as its version tells."""
        return tensor is self.tensor and tensor._version == self.version


@functools.cache
def probe(length: int, device: torch.device) -> Tensor:
    """Numbers that differ from place to place, and are the same on all ranks."""
    if length < CHUNK:
        return probe(CHUNK, device)[:length]
    generator = torch.Generator().manual_seed(0)
    return (1 + torch.rand(CHUNK, generator=generator, dtype=torch.float32, device="cpu")).to(
        device
    )


def flat(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.resolve_conj())
    return gradient.reshape(-1)


def sum_of_bits(gradient: Tensor) -> Tensor:
    """It sees the smallest change, which checksum() may round away, but not where that is."""
    numbers = flat(gradient).contiguous()
    integer = {1: torch.int8, 2: torch.int16}.get(numbers.element_size(), torch.int32)
    return numbers.view(integer).sum(dtype=torch.int32)


def checksum(gradient: Tensor) -> Tensor:
    """It stays on the gradient's device, so that nothing waits for that."""
    numbers = flat(gradient)
    if len(numbers) > CHUNK:
        parts = torch.stack([checksum(chunk) for chunk in numbers.split(CHUNK)])
        return checksum(parts)
    return torch.dot(numbers.float(), probe(len(numbers), numbers.device))


def as_bits(checksums: Sequence[Tensor]) -> list[int]:
    """Unlike floats, these also equal each other for NaN. It waits for the device once."""
    if not checksums:
        return []
    device = checksums[0].device
    return torch.stack([each.to(device) for each in checksums]).view(torch.int32).tolist()
