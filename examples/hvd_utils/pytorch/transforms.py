"""The fixed steps from an image to a model's input. The augmentation is in the script."""

from __future__ import annotations

from functools import cache

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms import functional


def centre_crop(image: Image, side: int) -> Image:
    """Resize the short side to 256 and crop the central 224, or in proportion for another side."""
    resized = functional.resize(image, round(side * 256 / 224))
    return functional.center_crop(resized, side)


def normalise(images: Tensor, mean: tuple, deviation: tuple) -> Tensor:
    """Turn a batch of bytes, with its channels last, into a model's input."""
    images = images.permute(0, 3, 1, 2)  # in memory still channels_last, which suits a GPU
    if images.device.type == "cpu":
        images = images.contiguous()
    return (images / 255 - by_channel(mean, images.device)) / by_channel(deviation, images.device)


@cache
def by_channel(values: tuple, device: torch.device) -> Tensor:
    """Cached, because copying to a GPU at each step would wait for it, as torchvision does."""
    return torch.tensor(values, device=device).view(-1, 1, 1)
