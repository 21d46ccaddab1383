"""Sends Python objects between ranks, in chunks, as one collective cannot carry 2 GiB."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

CHUNK_BYTES = 64 * 2**20
FAILED = -1  # in the place of a length

# A framework's collective: it takes an array of bytes and a name, and returns an array of bytes.
Collective = Callable[[np.ndarray, str], np.ndarray]


def exchange_length(length: int, collective: Collective, name: str) -> list[int]:
    as_bytes = np.array([length], np.int64).view(np.uint8)
    return collective(as_bytes, f"{name}.sz").view(np.int64).tolist()


def dump(obj: Any, collective: Collective, name: str) -> np.ndarray:
    """The pickled object. If that fails, the other ranks are told, so that they do not wait."""
    try:
        return np.frombuffer(cloudpickle.dumps(obj), np.uint8)
    except Exception:
        exchange_length(FAILED, collective, name)
        raise


def broadcast(obj: Any, is_root: bool, collective: Collective, name: str | None) -> Any:
    name = name or "broadcast_object"
    pickled = dump(obj, collective, name) if is_root else np.empty(0, np.uint8)
    (length,) = exchange_length(len(pickled), collective, name)
    if length == FAILED:
        raise pickle.PicklingError("The root rank cannot pickle its object. See that rank's error.")
    if not is_root:
        pickled = np.empty(length, np.uint8)
    for start in range(0, length, CHUNK_BYTES):
        chunk = pickled[start : start + CHUNK_BYTES]
        received = collective(chunk, f"{name}.t")
        if not is_root:
            chunk[:] = received
    return obj if is_root else pickle.loads(pickled.data)


def allgather(obj: Any, collective: Collective, name: str | None) -> list[Any]:
    name = name or "allgather_object"
    mine = dump(obj, collective, name)
    lengths = exchange_length(len(mine), collective, name)
    if FAILED in lengths:
        raise pickle.PicklingError(
            f"Rank {lengths.index(FAILED)} cannot pickle its object. See that rank's error."
        )
    everyones = [np.empty(length, np.uint8) for length in lengths]
    share = max(CHUNK_BYTES // len(lengths), 1)
    # MXNet has no empty arrays, so each rank's chunk has one byte more.
    padding = np.zeros(1, np.uint8)
    for start in range(0, max(lengths), share):
        received = collective(np.concatenate([mine[start : start + share], padding]), f"{name}.t")
        for pickled in everyones:
            chunk = pickled[start : start + share]
            chunk[:] = received[: len(chunk)]
            received = received[len(chunk) + len(padding) :]
    return [pickle.loads(pickled.data) for pickled in everyones]
