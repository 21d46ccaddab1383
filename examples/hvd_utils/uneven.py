"""Makes files of unequal length from the shipped sample, as a stand-in for real data."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hvd_utils.files import using
from hvd_utils.recipes import load_digits

SAMPLES = 6001


def write_files(folder: Path, sizes: list[int], numbers: Iterable[int]) -> list[Path]:
    """Cut the sample into parts of these sizes, and write the parts that have these numbers."""
    images, labels = load_digits("train")
    paths = []
    for number in numbers:
        first = sum(sizes[:number])
        part = slice(first, first + sizes[number])
        path = folder / f"part-{number}.npz"
        with using(path, "Check --output-dir."):
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(path, images=images[part], labels=labels[part])
        paths.append(path)
    return paths


def check_file_sizes(parser: ArgumentParser, sizes: list[int]) -> None:
    if min(sizes) < 0 or not 0 < sum(sizes) <= SAMPLES:
        parser.error(
            f"--file-sizes must not be negative, and must add up to 1 to {SAMPLES} samples"
        )
