"""Reads MNIST, and other data in its IDX format."""

from __future__ import annotations

import gzip
import math
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hvd_utils.arrays import Data, Split, check_labels, count_samples
from hvd_utils.files import check_not_placeholder

MAX_SAMPLES = 1_000_000
QMNIST_ADVICE = (
    "QMNIST keeps its labels in a table, which this script does not read. "
    "Change load_mnist to take the table's first column, or use MNIST."
)
EMNIST_ADVICE = (
    "To train on EMNIST, copy the four files of one of its sets, such as digits, to a folder. "
    "Name them train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, and likewise with t10k "
    "for the test files."
)


def read_split(folder: Path, name: str, classes: int) -> Split:
    """Images of 28 x 28 values from 0 to 255, and their labels. `name` is "train" or "t10k"."""
    images_path = find_idx(folder, f"{name}-images")
    labels_path = find_idx(folder, f"{name}-labels")
    images = read_idx(images_path, 28, 28)
    labels = read_idx(labels_path)
    if len(labels) != len(images):
        sys.exit(f"{labels_path} must hold one label for each image in {images_path}.")
    check_labels(labels, classes, labels_path)
    return Split(images.astype(np.float32), labels.astype(np.int64))


def find_idx(folder: Path, name: str) -> Path:
    """Find an IDX file, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
    names = [f"{name}[-.]idx[13]-ubyte", f"{name}[-.]idx[13]-ubyte.gz"]
    found = find_files(folder, names)
    homes = sorted({str(path.parent) for path in found})
    if len(homes) > 1:
        sys.exit(f"{name} is in {' and in '.join(homes)}. Give one of them as --data-dir.")
    if found:
        return found[0]
    advice = "Check --data-dir, or run `hvdbook data mnist`."
    if find_files(folder, ["qmnist-*", "*-labels-idx2-int*"]):
        advice = QMNIST_ADVICE
    elif find_files(folder, ["emnist-*"]):
        advice = EMNIST_ADVICE
    sys.exit(f"No {name} IDX file in {folder}. {advice}")


def find_files(folder: Path, patterns: list[str]) -> list[Path]:
    """The matching files in the folder or, if there are none, up to two levels below it."""

    def matches(place: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(place + pattern)]
        return [path for path in paths if path.is_file()]

    return matches("") or matches("*/") + matches("*/*/")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    """Read an IDX file. Each sample in it must have the given shape."""
    try:
        check_not_placeholder(path)
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header_words = 2 + len(shape)  # a type code, the sample count, and each dimension
            code, count, *sides = struct.unpack(f">{header_words}I", file.read(4 * header_words))
            if code == 0xC02:  # rows of 32-bit integers
                sys.exit(f"{path} is QMNIST's. {QMNIST_ADVICE}")
            if code != 0x801 + len(shape) or tuple(sides) != shape:
                raise ValueError(f"not an IDX file of {'28 x 28 images' if shape else 'labels'}")
            if not 0 < count <= MAX_SAMPLES:
                raise ValueError(f"it claims {count} samples, and the limit is 1 to {MAX_SAMPLES}")
            length = count * math.prod(shape)
            content = file.read(length + 1)
            if len(content) != length:
                raise ValueError(f"its length does not match its {count} samples")
            return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is truncated or corrupt ({error}). Get a new copy.")


def check_same_data(run: Any, data: Data, folder: Path) -> None:
    """Without --data-dir, a run that was trained on other data would continue on the sample."""
    if folder.name != "mnist-sample":
        return
    samples = count_samples(data.validation)
    mean = np.mean(run.about.get("mean", 0))
    has_other_size = run.metrics.get("val_samples", samples) != samples
    has_other_mean = not np.isclose(np.mean(run.saved_about.get("mean", mean)), mean, rtol=1e-4)
    if has_other_size or has_other_mean:
        sys.exit(f"This run was not trained on {folder}. Pass the --data-dir that it started with.")
