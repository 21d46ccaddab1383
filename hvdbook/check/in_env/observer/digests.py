"""Digests: a few numbers that summarize a tensor, and a few bytes that identify a sample."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from hvdbook.check.in_env.observer.recorder import SAMPLE_BYTES, Samples

NUMBERS = 4  # in a tensor's digest
COLUMNS = 251  # a prime, so that no layer's rows line up with these
PROJECTION = np.random.RandomState(0).standard_normal((NUMBERS, COLUMNS)) / np.sqrt(NUMBERS)


@functools.cache
def signs(count: int) -> np.ndarray:
    return np.random.RandomState(1).choice(np.array([-1, 1], np.int8), count)


def folded(array: np.ndarray) -> np.ndarray:
    """A count sketch. Unlike a checksum, it keeps sums, and distances to about a tenth."""
    flat = np.ravel(array)
    if np.iscomplexobj(flat):
        flat = flat.view(flat.real.dtype)
    rows, rest = divmod(flat.size, COLUMNS)
    table = flat[: rows * COLUMNS].reshape(rows, COLUMNS)
    with np.errstate(all="ignore"):
        sums = np.einsum("i,ij->j", signs(rows), table, dtype=np.float64, casting="unsafe")
        sums[:rest] += flat[rows * COLUMNS :].astype(np.float64)
    return sums


def projected(array: np.ndarray) -> np.ndarray:
    """Short enough for every step. From it, the judge can still tell rounding from drift."""
    with np.errstate(all="ignore"):
        return (PROJECTION * folded(array)).sum(axis=1)


def of_each(arrays: Iterable[np.ndarray]) -> bytes:
    """Give it a generator, so that only one tensor at a time is copied from its device."""
    return b"".join(projected(array).tobytes() for array in arrays)


def of_all(arrays: Iterable[np.ndarray]) -> bytes:
    return sum(map(projected, arrays), np.zeros(NUMBERS)).tobytes()


def of_bytes(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=SAMPLE_BYTES).digest()


def bytes_of(row: np.ndarray) -> bytes:
    if row.dtype == object:  # text
        return repr(row.tolist()).encode()
    return row.tobytes().rstrip(b"\0")  # how far a sample is padded depends on its batch


def of_samples(inputs: Sequence[np.ndarray]) -> dict[int, Samples]:
    """The rows of a model's inputs. Inputs with equally many rows are grouped under the first.

    Most likely, the largest such group is the batch, and the others are masks or the like.
    """
    groups: dict[int, list[int]] = {}
    for place, array in enumerate(inputs):
        if array.ndim and array.size:
            groups.setdefault(len(array), []).append(place)
    found = {}
    for count, places in groups.items():
        tables = [inputs[place].reshape(count, -1) for place in places]
        digests = [of_bytes(b"|".join(map(bytes_of, rows))) for rows in zip(*tables)]
        is_the_largest = len(places) == max(map(len, groups.values()))
        width = sum(table.shape[1] for table in tables) if is_the_largest else 0
        found[places[0]] = Samples(b"".join(digests), width)
    return found
