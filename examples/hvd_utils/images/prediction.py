"""What the predict scripts share: their flags, the model's input, and the printed answer."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from hvd_utils import formats
from hvd_utils.images.crops import centre_crop
from hvd_utils.images.decoding import exit_if_unreadable, read_image

NEEDED = {"model", "image_size", "mean", "deviation"}


def parse_args(description: str | None) -> Namespace:
    parser = ArgumentParser(description=description)
    parser.add_argument("checkpoint", type=Path, help="the last or the best checkpoint of a run")
    parser.add_argument("image", type=Path, help="the image to classify")
    return parser.parse_args()


def read_about(saved: dict) -> dict:
    """What the checkpoint records of its model and its input. Call this inside files.using."""
    if not isinstance(saved, dict) or "format" not in saved:
        raise ValueError("it is not a checkpoint of a training script")
    about = formats.about(formats.check_format(saved))
    missing = NEEDED - about.keys()
    if missing:
        raise ValueError(
            f"it does not record its {', '.join(sorted(missing))}. "
            "A checkpoint of format 1 or 2 gains them if you resume it for one more epoch"
        )
    return about


def read_pixels(path: Path, about: dict, crop: Callable = centre_crop) -> np.ndarray:
    """The image as validation sees it: side x side x channels, from 0 to 255."""
    with exit_if_unreadable():
        image = read_image(lambda: path.open("rb"), path, about.get("white", 1))
    side = about["image_size"]
    if len(about["mean"]) == 1:  # MNIST's images are greyscale, and are not cropped
        grey = image.convert("L").resize((side, side), Image.Resampling.BILINEAR)
        return np.array(grey)[:, :, None]
    return np.array(crop(image, side))


def prepare_image(path: Path, about: dict, crop: Callable = centre_crop) -> np.ndarray:
    """A normalised batch of one image: 1 x side x side x channels, in float32."""
    pixels = read_pixels(path, about, crop) / 255
    return ((pixels - about["mean"]) / about["deviation"]).astype(np.float32)[None]


def print_top_classes(logits: np.ndarray, about: dict, count: int = 5) -> None:
    """Print a line for each of the likeliest classes: its probability, and then its name."""
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, dtype=float))
    classes = about.get("classes") or range(len(logits))
    for label in np.argsort(-logits, kind="stable")[:count]:
        print(f"{probabilities[label]:.4f}  {classes[label]}")
