"""Reads images from RecordIO files, as MXNet's im2rec packs them.

MXNet's own readers cannot skip an image's data, and are not thread-safe.
"""

from __future__ import annotations

import io
import os
import struct
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from mxnet import recordio

from hvd_utils import ranks
from hvd_utils.files import using
from hvd_utils.images.folders import ImageFolder, Listing

MAGIC = b"\x0a\x23\xd7\xce"
MAX_CLASSES = 1_000_000


class RecordFile(ImageFolder):
    """An image's name is the position of its record, in bytes. The classes are only numbers."""

    def listing(self, classes: list[str]) -> Listing:
        labels = read_labels(self.path, len(classes) or MAX_CLASSES)
        count = max(labels.values()) + 1
        if count < len(classes):
            raise ValueError(f"it has fewer than {len(classes)} classes. Pack it with all of them.")
        return Listing(
            classes or [f"label {number}" for number in range(count)],
            names=np.array(list(labels)).astype(bytes),
            labels=np.array(list(labels.values())),
        )

    def open(self, name: str) -> BinaryIO:
        with self.path.open("rb", buffering=4096) as file:
            file.seek(int(name))
            _, image = read_record(file)
        return io.BytesIO(image)


def source_type(args: Namespace) -> type[ImageFolder]:
    """Whether the flags name RecordIO files or folders. Exit if the two splits do not match."""
    is_packed = ranks.on_rank_0(partial(are_records, args.train_dir, args.val_dir), "source")
    return RecordFile if is_packed else ImageFolder


def are_records(training: Path | None, validation: Path | None) -> bool:
    if not validation:
        return False
    with using(validation):
        if training and training.is_file() != validation.is_file():
            sys.exit(f"{training} and {validation} must both be RecordIO files, or neither.")
        if training and training.is_file():
            check_same_labels(training, validation)
        return validation.is_file()


def check_same_labels(training: Path, validation: Path) -> None:
    """im2rec numbers each split's folders by itself, so one stray folder shifts the labels."""
    trained = labels_by_folder(training)
    for folder, labels in sorted(labels_by_folder(validation).items()):
        if labels.isdisjoint(trained.get(folder, labels)):
            raise ValueError(
                f"the class {folder!r} has another label in {training}. "
                "Give both splits the same class folders, and pack them again"
            )


def labels_by_folder(source: Path) -> dict[str, set[float]]:
    """Read the list that im2rec packed the file from, if it is still there."""
    path = source.with_suffix(".lst")
    labels: dict[str, set[float]] = {}
    for line in path.read_bytes().splitlines() if path.exists() else []:
        if line.count(b"\t") == 2:
            _, label, image = os.fsdecode(line).split("\t")
            folder = os.path.basename(os.path.dirname(image))
            labels.setdefault(folder, set()).add(float(label))
    return labels


def read_labels(path: Path, classes: int) -> dict[int, int]:
    """Each record's label, by the record's position."""
    labels: dict[int, int] = {}
    size = path.stat().st_size
    with path.open("rb", buffering=4096) as file:  # network disks default to megabytes
        while file.tell() < size or not labels:
            position = file.tell()
            try:
                header, _ = read_record(file, limit=64)
                label = np.asarray(header.label).item()
                if file.tell() > size:
                    raise ValueError("it is truncated")
                if not (0 <= label < classes and label == int(label)):
                    raise ValueError(f"its label, {label}, is not a valid class")
            except (ValueError, struct.error) as error:
                raise ValueError(f"at byte {position}: {error}. Rebuild the file.") from None
            labels[position] = int(label)
    return labels


def read_record(file: BinaryIO, limit: int = 2**29) -> tuple[recordio.IRHeader, bytes]:
    """Read the record at the current position, or only the first `limit` bytes of its parts."""
    parts = []
    while True:  # a record is stored in parts wherever the magic number occurs in it
        magic, word = struct.unpack("<4sI", file.read(8))
        if magic != MAGIC:
            raise ValueError("no record starts there")
        kind, length = divmod(word, 2**29)
        padding = -length % 4
        end = file.tell() + length + padding
        parts.append(file.read(min(length, limit)))
        file.seek(end)
        if kind in (0, 3):  # whole, or the last part
            return recordio.unpack(MAGIC.join(parts))
