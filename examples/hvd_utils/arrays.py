"""Data that every rank holds in memory, and checks that all ranks hold the same."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hvd_utils import ranks


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Data(NamedTuple):
    training: Any
    validation: Any
    about: Mapping = {}  # how the inputs were prepared, for the checkpoint


def check_data(data: Data, source: object = "The data") -> None:
    """Exit if the samples would silently spoil training, or if the ranks have different data.

    A split is a tuple or a dictionary of arrays. Of another data set, only the length is compared.
    """
    faults = []
    counts = []
    prints: list[np.ndarray] = []
    for name, split in (("training", data.training), ("validation", data.validation)):
        arrays = arrays_of(split)
        faults += [f"The {name} data {fault}." for fault in faults_of(arrays)]
        counts.append(count_samples(split))
        prints += map(fingerprint, arrays)
    ours: dict = {"faults": faults, "counts": counts, "prints": prints}
    reports = ranks.gather(ours, "data")
    for rank, report in enumerate(reports):
        if report["faults"]:
            sys.exit(f"On rank {rank}: {' '.join(report['faults'])}")
        is_same = map(same_fingerprint, report["prints"], reports[0]["prints"])
        if report["counts"] != reports[0]["counts"] or not all(is_same):
            sys.exit(
                f"Ranks 0 and {rank} have different data. All must load the same samples in the "
                "same order: check each host's files, sort any list of files, and seed any split."
            )
    ranks.log(f"{source}: {counts[0]} training and {counts[1]} validation samples")


def arrays_of(split: Any) -> list[np.ndarray]:
    if isinstance(split, Mapping):
        split = tuple(split.values())
    if isinstance(split, tuple):
        return [array for part in split for array in arrays_of(part)]
    return [np.asarray(split)] if hasattr(split, "__array__") else []


def count_samples(split: Any) -> int:
    arrays = arrays_of(split)
    return len(arrays[0] if arrays else split)


def take(split: Any, indices: Any) -> Any:
    """These samples of each array in a split, in the split's own structure."""
    if isinstance(split, Mapping):
        return {name: take(part, indices) for name, part in split.items()}
    if isinstance(split, tuple):
        return tuple(take(part, indices) for part in split)
    return split[indices]


def faults_of(arrays: list[np.ndarray]) -> Iterator[str]:
    lengths = [len(array) for array in arrays]
    if 0 in lengths or len(set(lengths)) > 1:
        yield f"has arrays of {' and '.join(map(str, lengths))} samples"
        return
    for array in arrays:
        rows = array.reshape(len(array), -1)
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            first = np.isfinite(rows).all(axis=1).argmin()
            yield f"has NaN or infinity in sample {first}. Fill it in, or leave that sample out"


def check_labels(labels: np.ndarray, classes: int, source: object) -> None:
    """For a classifier's loader. Some losses ignore a label that is no class, or clip it."""
    unknown = np.setdiff1d(labels, range(classes))
    if len(unknown):
        is_too_high = unknown[-1] >= classes
        advice = f" Set CLASSES to {int(unknown[-1]) + 1} in the script." if is_too_high else ""
        fault = f"has the label {unknown[-1]}, and the model's classes are 0 to {classes - 1}"
        sys.exit(f"{source} {fault}.{advice}")


def fingerprint(array: np.ndarray) -> np.ndarray:
    """A few weighted sums of the data. Unlike a checksum, they tolerate rounding differences."""
    rows = array.reshape(len(array), -1 if len(array) else 1)
    if rows.dtype.kind not in "biuf":  # such as the names of files
        rows = np.array([[zlib.crc32(str(row).encode())] for row in rows.tolist()])
    rng = np.random.default_rng(0)
    samples = rows @ rng.standard_normal(rows.shape[1], np.float32)
    return rng.standard_normal((8, len(samples))) @ samples


def same_fingerprint(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs))
