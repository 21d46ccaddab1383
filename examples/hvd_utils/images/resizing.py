"""The resizing of a training crop for Keras and MXNet. OpenCV does it faster than Pillow."""

from __future__ import annotations

import cv2
import numpy as np
from PIL import Image

from hvd_utils.images.jpeg import Box, cut_out

cv2.setNumThreads(0)  # the loader has a thread for each core already


def resized_crop(image: Image.Image, box: Box, side: int) -> Image.Image:
    """Resize this part of the image to side x side, with antialiasing."""
    pixels = np.asarray(cut_out(image, box, side))
    height, width, _ = pixels.shape
    if max(height, width) > side:
        pixels = cv2.GaussianBlur(pixels, (0, 0), blur(width / side), sigmaY=blur(height / side))
    return Image.fromarray(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR))


def blur(shrinkage: float) -> float:
    """The deviation that makes bilinear interpolation as smooth as it is in Pillow."""
    return max((shrinkage**2 - 1) / 6, 1e-4) ** 0.5
