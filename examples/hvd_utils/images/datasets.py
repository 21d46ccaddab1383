"""Data sets of images, for PyTorch's DataLoader and for ThreadedLoader."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
from PIL.Image import Image

from hvd_utils import ranks
from hvd_utils.files import using
from hvd_utils.images.decoding import read_image
from hvd_utils.images.folders import ImageFolder, Listing
from hvd_utils.images.jpeg import is_plain_jpeg

MEAN = (0.485, 0.456, 0.406)  # of ImageNet's red, green and blue channels
DEVIATION = (0.229, 0.224, 0.225)


class Transforms(NamedTuple):
    training: Callable[[Image, int, np.random.Generator], Image]
    validation: Callable[[Image, int], Image]
    white: float  # the value of white in all images of floats or 32-bit integers


class ImageDataset:
    """A sample is an array of side x side x 3 bytes, and a label.

    The key (index, epoch) gives a training sample, and an index alone gives a validation sample.
    """

    def __init__(
        self, source: ImageFolder, listing: Listing, transforms: Transforms, args: Namespace
    ):
        self.source = source
        self.names = listing.names
        self.labels = listing.labels
        self.transforms = transforms
        self.side = args.image_size
        self.seed = args.seed

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[np.ndarray, np.int64]:
        index, epoch = key if isinstance(key, tuple) else (key, None)
        return self.pixels(index, epoch), self.labels[index]

    def pixels(self, index: int, epoch: int | None) -> np.ndarray:
        name = os.fsdecode(self.names[index])
        if epoch is None:
            return np.array(self.transforms.validation(self.read(name), self.side))
        # A plain JPEG stays undecoded until the crop is known. If that fails, the full read below
        # names a damaged file, and a mistake in the augmentation is raised again.
        with contextlib.suppress(Exception), self.source.open(name) as file:
            image = PIL.Image.open(file)
            if is_plain_jpeg(image):
                return self.augmented(image, index, epoch)
        return self.augmented(self.read(name), index, epoch)

    def read(self, name: str) -> Image:
        open_file = partial(self.source.open, name)
        return read_image(open_file, self.source.path / name, self.transforms.white)

    def augmented(self, image: Image, index: int, epoch: int) -> np.ndarray:
        # Each image has its own seed, so its crop is the same on any rank, and after a resume.
        rng = np.random.default_rng([self.seed, epoch, index, 1])
        return np.array(self.transforms.training(image, self.side, rng))


class SyntheticDataset(ImageDataset):
    def pixels(self, index: int, epoch: int | None) -> np.ndarray:
        shape = (self.side, self.side, 3)
        return np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)


class ImageData(NamedTuple):
    classes: list[str]
    training: ImageDataset
    validation: ImageDataset

    @property
    def about(self) -> dict:
        """For the checkpoint. A script adds the name of its model, and how it normalises."""
        side = self.validation.side
        white = self.validation.transforms.white
        return {"classes": self.classes, "image_size": side, "white": white}


def load_images(
    args: Namespace,
    classes: list[str],
    transforms: Transforms,
    source_of: Callable[[Path], ImageFolder] = ImageFolder,
) -> ImageData:
    """The data that the flags name. If `classes` is empty, the first folder gives the classes.

    Without --train-dir, which --evaluate allows, the training set is empty.
    """
    if args.synthetic:
        return synthetic_data(args, classes, transforms)
    datasets = []
    for path in (args.train_dir, args.val_dir):
        source = source_of(path or args.val_dir)
        listing = Listing(classes, np.zeros(0, bytes), np.zeros(0, int))
        if path:  # only rank 0 lists the files, so all ranks have the same list
            listing = ranks.on_rank_0(partial(list_source, source, classes), "listing")
        classes = listing.classes
        datasets.append(ImageDataset(source, listing, transforms, args))
    return ImageData(classes, *datasets)


def list_source(source: ImageFolder, classes: list[str]) -> Listing:
    with using(source.path):
        return source.listing(classes)


def synthetic_data(args: Namespace, classes: list[str], transforms: Transforms) -> ImageData:
    classes = classes or [str(number) for number in range(1000)]
    global_batch = ranks.size() * args.batch_size * args.batches_per_allreduce
    counts = {"train": (args.steps_per_epoch or 20) * global_batch, "val": 101}
    datasets = []
    for split, count in counts.items():
        source = ImageFolder(Path("synthetic", split))
        numbers = np.arange(count)
        listing = Listing(classes, names=numbers, labels=numbers % len(classes))
        datasets.append(SyntheticDataset(source, listing, transforms, args))
    return ImageData(classes, *datasets)
