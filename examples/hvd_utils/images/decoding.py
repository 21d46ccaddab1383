"""Decodes an image of any common format, depth and orientation into RGB."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

MAX_PIXELS = Image.MAX_IMAGE_PIXELS = 120_000_000
PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # Pillow would refuse a colour profile above 1 MB


class UnreadableImageError(Exception):
    """Carries the message from a data loader's worker to its rank."""


def read_image(open_file: Callable[[], BinaryIO], path: Path, white: float) -> Image.Image:
    """Read an image as upright RGB. The format comes from the content, not the extension.

    `path` names it in messages. `white` is the value of white in images of floats or 32 bits.
    """
    try:
        with open_file() as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it exceeds the limit of {MAX_PIXELS} pixels")
            image.load()
            with contextlib.suppress(Exception):  # many valid images have corrupt EXIF tags
                ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image, white)
    except Exception as error:  # a corrupt file can raise any exception
        raise UnreadableImageError(f"Cannot read {path}: {error}. Replace or remove it.") from None


def to_rgb(image: Image.Image, white: float) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # greyscale above 8 bits, which convert() would clip
        grey = np.asarray(image) * (255 / white_level(image, white))
        return Image.fromarray(grey.round().astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def white_level(image: Image.Image, white: float) -> float:
    """The pixel value of white. It never depends on the content, so all images share a scale."""
    has_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    if has_16_bits and image.mode != "F":
        return 2**16 - 1
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values, {values.min()} to {values.max()}, are not within 0 to {white}. "
            "If your images have another scale, set WHITE in the training script"
        )
    return white


@contextlib.contextmanager
def exit_if_unreadable() -> Iterator[None]:
    """Exit with the message alone. From a worker process, it comes wrapped in a traceback."""
    try:
        yield
    except UnreadableImageError as error:
        sys.exit(str(error).split(f"{type(error).__name__}: ", 1)[-1].strip())
