"""The crop for validation and prediction. The random crop for training is in each script."""

from __future__ import annotations

import numpy as np
from PIL import Image


def centre_crop(image: Image.Image, side: int) -> Image.Image:
    """Resize the short side to 256 and crop the central 224, or in proportion for another side."""
    size = np.array(image.size)
    resized = size * round(side * 256 / 224) // size.min()
    corner = np.round((resized - side) / 2)
    left, top = corner * size / resized
    right, bottom = (corner + side) * size / resized
    return image.resize((side, side), Image.Resampling.BILINEAR, (left, top, right, bottom))
