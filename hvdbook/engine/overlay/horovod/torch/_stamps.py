"""Tells whether the script has changed a gradient since backward() returned.

A tensor's version is not enough: GradScaler, and a write through `.data`, leave it as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

CHUNK = 1 << 20
ROW = 256


class Snapshot:
    """A checksum for each row of a buffer that holds several gradients."""

    def __init__(self, rows: Tensor, first_rows: list[int]) -> None:
        self.rows = rows
        self.first_rows = first_rows  # of each gradient, and then the number of all rows
        self.checksums = checksums_of_rows(rows)

    def changed_gradients(self) -> set[int]:
        now = checksums_of_rows(self.rows)
        if torch.equal(now, self.checksums):
            return set()
        changes = torch.nn.functional.pad((now != self.checksums).cumsum(0), (1, 0))
        counts = changes[self.first_rows].diff().tolist()
        return {index for index, count in enumerate(counts) if count}


class Stamp:
    def __init__(self, tensor: Tensor, borrowed: Tensor | None = None) -> None:
        self.tensor = tensor
        self.borrowed = borrowed  # the average whose memory it has taken
        self.version = tensor._version
        self.checksum: Tensor | None = None
        self.part: tuple[Snapshot, int] | None = None  # stands in for the checksum

    @property
    def is_sealed(self) -> bool:
        return self.part is not None or self.checksum is not None

    def seal(self) -> None:
        """Before the script gets to see the tensor."""
        if not self.is_sealed:
            self.checksum = checksum(self.tensor)
        self.version = self.tensor._version  # it may share that with another gradient

    def matches(self, tensor: Tensor | None) -> bool:
        """As far as its version tells."""
        return tensor is self.tensor and tensor._version == self.version


def unchanged(stamps: list[Stamp]) -> set[Stamp]:
    """Those of the sealed stamps whose tensors still hold the same numbers."""
    parts = {stamp: stamp.part for stamp in stamps if stamp.part}
    snapshots = {snapshot for snapshot, _ in parts.values()}
    changed = {snapshot: snapshot.changed_gradients() for snapshot in snapshots}
    found = {
        stamp
        for stamp, (snapshot, index) in parts.items()
        # `grad.data = ...` takes a gradient out of the buffer, and leaves its version as it is.
        if index not in changed[snapshot] and stamp.tensor.is_set_to(stamp.borrowed)
    }

    others = [stamp for stamp in stamps if not stamp.part]
    bits = as_bits([each for stamp in others for each in (stamp.checksum, checksum(stamp.tensor))])
    pairs = zip(others, bits[::2], bits[1::2])
    return found | {stamp for stamp, before, now in pairs if before == now}


@functools.cache
def probe(length: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Numbers that differ from place to place, and are the same on all ranks."""
    if length < CHUNK:
        return probe(CHUNK, device)[:length].to(dtype)
    generator = torch.Generator().manual_seed(0)
    numbers = 1 + torch.rand(CHUNK, generator=generator, dtype=torch.float32, device="cpu")
    return numbers.to(device)


def checksums_of_rows(rows: Tensor) -> Tensor:
    """As integers, which also equal each other for NaN."""
    if rows.element_size() < 4:
        chunks = rows.split(CHUNK // ROW)
        return torch.cat([checksums_of_rows(chunk.float()) for chunk in chunks])
    sums = rows.new_empty(len(rows))
    torch.mv(rows, probe(ROW, rows.device, rows.dtype), out=sums)  # autocast leaves `out` alone
    return sums.view(torch.int64 if sums.element_size() == 8 else torch.int32)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 2 and not tensor.is_contiguous() and tensor.stride(1) == 1


def flat(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.resolve_conj())
    if is_channels_last(gradient):
        gradient = gradient.movedim(1, -1)  # in the order of its memory, which needs no copy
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
