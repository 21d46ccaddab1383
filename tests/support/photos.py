"""Folders of photos for the ImageNet scripts, and small settings to train on them."""

import numpy as np
from PIL import Image

from tests.support import idx

CLASSES = {"four": 4, "one": 1, "seven": 7, "zero": 0}
TRAIN, VAL = 641, 101
SMALL_MODEL = {  # each with BatchNorm and dropout
    "mxnet": "mobilenetv3_small",
    "pytorch": "mobilenet_v3_small",
    "tensorflow": "mobilenetv3small",
}
WITHOUT_DROPOUT = {"mxnet": "resnet18", "pytorch": "resnet18", "tensorflow": "mobilenetv2"}


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (8, 8), "red")).save(path, **{"format": "PNG", **options})
    return path


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def smooth(width, height, seed=0):
    """Like a photo, it changes little from one pixel to the next."""
    return noise(8, 6, seed).resize((width, height), Image.Resampling.BICUBIC)


def write_digits(folder, train=TRAIN, val=VAL):
    """The validation folder lacks the first class, so labels by position would all be wrong."""
    images, labels, val_images, val_labels = idx.sample().values()
    names = {digit: name for name, digit in CLASSES.items()}
    for split, pairs, digits, count in (
        ("train", zip(images, labels), list(names), train),
        ("val", zip(val_images, val_labels), list(names)[1:], val),
    ):
        chosen = [(image, names[label]) for image, label in pairs if label in digits][:count]
        for number, (image, name) in enumerate(chosen):
            save(folder / split / name / f"{number}.png", Image.fromarray(image))
    return folder


def small(script, data=None):
    """The flags for a small model and size, and for these folders."""
    flags = ["--model", SMALL_MODEL[script.framework], "--image-size", 32, "--batch-size", 32]
    return flags + (["--train-dir", data / "train", "--val-dir", data / "val"] if data else [])
