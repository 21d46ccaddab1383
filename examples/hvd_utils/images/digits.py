"""MNIST's digits as a source of images, for trying a script without any images of your own."""

from __future__ import annotations

import io
from argparse import Namespace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from hvd_utils import mnist
from hvd_utils.images.datasets import ImageData, ImageDataset, Transforms
from hvd_utils.images.folders import ImageFolder, Listing

CLASSES = [str(digit) for digit in range(10)]


class Digits(ImageFolder):
    """An image's name is its number."""

    def __init__(self, folder: Path, split: str):
        super().__init__(folder)
        images, self.labels = mnist.read_split(folder, split, len(CLASSES))
        self.images = images.astype(np.uint8)

    def listing(self, classes: list[str]) -> Listing:
        return Listing(classes, np.arange(len(self.labels)).astype(bytes), self.labels)

    def open(self, name: str) -> BinaryIO:
        file = io.BytesIO()
        Image.fromarray(self.images[int(name)]).save(file, "BMP")
        file.seek(0)
        return file


def load_digit_images(folder: Path, args: Namespace, transforms: Transforms) -> ImageData:
    sources = [Digits(folder, split) for split in ("train", "t10k")]
    datasets = [ImageDataset(each, each.listing(CLASSES), transforms, args) for each in sources]
    return ImageData(CLASSES, *datasets)
