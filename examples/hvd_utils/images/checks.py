"""Checks of the flags, the images and the model, made before any training time is spent."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import traceback
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from hvd_utils import cores, flags, ranks
from hvd_utils.images.datasets import ImageData, ImageDataset
from hvd_utils.images.decoding import exit_if_unreadable

MOST_WORKERS = 32  # caps the default of --workers, as each worker holds batches in memory


def default_workers() -> int:
    return min(cores.share_of_cores(cores.ranks_on_this_host()), MOST_WORKERS)


def check_flags(parser: ArgumentParser, args: Namespace) -> None:
    flags.check_flags(parser, args)
    if args.evaluate and (args.resume or not args.weights):
        parser.error("--evaluate takes its model from --weights, and has nothing to --resume")
    if args.synthetic:
        has_one_source = not args.train_dir and not args.val_dir
    else:
        has_one_source = args.val_dir and (args.train_dir or args.evaluate)
    if not has_one_source:
        parser.error("give either --train-dir and --val-dir, or --synthetic")


def check_data(data: ImageData, args: Namespace) -> None:
    """Say what the data is. Exit if it has only one class, or if it differs between hosts."""
    if len(data.classes) < 2:
        sys.exit(
            "There is only one class, so any model would score 100%. "
            "Give the folder that holds a sub-folder for each of the classes."
        )
    datasets = [dataset for dataset in (data.training, data.validation) if len(dataset)]
    if not args.synthetic:
        for dataset in datasets:
            check_same_images(dataset)
    counts = ", ".join(f"{len(dataset)} in {dataset.source.path}" for dataset in datasets)
    ranks.log(f"{args.model}, {len(data.classes)} classes; samples: {counts}")


def check_same_images(dataset: ImageDataset) -> None:
    reports = ranks.gather(spot_checks(dataset), "images")
    for rank, report in enumerate(reports):
        for path, checksum in zip(reports[0], report.values()):
            if checksum != reports[0][path]:
                sys.exit(
                    f"Ranks 0 and {rank} have different data: {path} differs, or is missing. "
                    "Copy the same files to every host."
                )


def spot_checks(dataset: ImageDataset) -> dict[str, int | None]:
    """Checksums of up to 100 images spread over the list, with None for a missing file."""
    checksums: dict[str, int | None] = {}
    stride = math.ceil(len(dataset) / 100)
    for name in map(os.fsdecode, dataset.names[::stride]):
        path = str(dataset.source.path / name)
        checksums[path] = None
        with contextlib.suppress(Exception), dataset.source.open(name) as file:
            checksums[path] = zlib.crc32(file.read(2**20))
    return checksums


def check_images(loader: Iterable) -> None:
    """Read every image now, so that a corrupt one does not waste an epoch."""
    with exit_if_unreadable():
        for _ in loader:
            pass


@contextlib.contextmanager
def check_model(args: Namespace) -> Iterator[None]:
    """Explain the errors with which the frameworks refuse an input of the wrong size."""
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        traceback.print_exc()  # the cause may also be a mistake in the model's code
        cause = str(error).strip().rpartition("\n")[2]
        sys.exit(f"Cannot run --model {args.model} at --image-size {args.image_size}: {cause}")
