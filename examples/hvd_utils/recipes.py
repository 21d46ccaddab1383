"""What the short recipes share: a small data set, and an output folder without a Run."""

from __future__ import annotations

import math
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from hvd_utils import mnist, ranks
from hvd_utils.arrays import Split
from hvd_utils.files import using
from hvd_utils.flags import find_sample
from hvd_utils.folder import METRICS, append_metrics, has_epochs, lock_folder
from hvd_utils.metrics import in_words, plain


def load_digits(split: str) -> Split:
    """The shipped sample's images, flat and scaled to [0, 1]. `split` is "train" or "t10k"."""
    folder = find_sample(__file__, "mnist-sample")
    if not folder.is_dir():
        sys.exit(f"Cannot read {folder}. `hvdbook new` copies a recipe with its data.")
    images, labels = mnist.read_split(folder, split, classes=10)
    return Split(images.reshape(-1, 784) / np.float32(255), labels)


def files_in_the_way(folder: Path, *outputs: str) -> str:
    """The names of the files that a new run would spoil."""
    with using(folder, "Check --output-dir."):
        names = [path.name for pattern in outputs for path in sorted(folder.glob(pattern))]
        if has_epochs(folder):
            names.append(METRICS)
    return ", ".join(names)


def require_new_folder(parser: ArgumentParser, args: Namespace, *outputs: str) -> None:
    """`outputs` are the names or patterns of the files that the script writes."""
    names = files_in_the_way(args.output_dir, *outputs)
    if names:
        parser.error(f"{args.output_dir} holds a run already ({names}). Change --output-dir.")


def require_new_folder_or_resume(
    parser: ArgumentParser, args: Namespace, checkpoint: str, *outputs: str
) -> None:
    if not os.path.exists(args.output_dir / checkpoint):  # Path.exists can raise
        require_new_folder(parser, args, *outputs)
    elif not args.resume:
        parser.error(f"{args.output_dir} holds a run already. Add --resume, or change the folder.")


def open_folder(folder: Path) -> Path:
    """Rank 0 creates and locks its folder. All ranks get that path, as their defaults differ."""

    def lock() -> Path:
        lock_folder(folder)
        return folder

    return ranks.on_rank_0(lock, "folder")


def check_metrics(metrics: dict) -> None:
    if not all(math.isfinite(value) for value in metrics.values() if isinstance(value, float)):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")


def log_epoch(folder: Path, metrics: dict) -> None:
    """On one rank: print the metrics, and append them to metrics.jsonl unless it has them."""
    metrics = plain(metrics)
    check_metrics(metrics)
    with using(folder, "Check --output-dir."):  # an elastic job's rank 0 can move to another host
        folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        print(in_words(metrics), flush=True)
