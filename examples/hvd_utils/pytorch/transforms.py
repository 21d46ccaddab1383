"""The steps from an image to a model's input. The script chooses the augmentation."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from PIL.Image import Image, fromarray
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision import transforms
from torchvision.transforms import functional

from hvd_utils.images.jpeg import cut_out


class RandomResizedCrop(transforms.RandomResizedCrop):
    """torchvision's crops, faster. As the first transform, it decodes only what the crop needs."""

    def forward(self, image: Image) -> Image:
        if getattr(image, "mode", None) != "RGB" or self.interpolation.value != "bilinear":
            return super().forward(image)
        top, left, height, width = self.get_params(image, self.scale, self.ratio)
        part = cut_out(image, (left, top, left + width, top + height), max(self.size))
        pixels = torch.from_numpy(np.array(part)[None]).permute(0, 3, 1, 2)
        resized = interpolate(pixels, self.size, mode="bilinear", antialias=True)
        return fromarray(resized.numpy()[0].transpose(1, 2, 0))


def centre_crop(image: Image, side: int) -> Image:
    """Resize the short side to 256 and crop the central 224, or in proportion for another side."""
    resized = functional.resize(image, round(side * 256 / 224))
    return functional.center_crop(resized, side)


def normalise(images: Tensor, mean: tuple, deviation: tuple) -> Tensor:
    """Turn a batch of bytes, with its channels last, into a model's input."""
    rows = images.flatten(2).to(torch.float32, copy=True)  # rows are quicker to work on than pixels
    width = images.shape[2]
    rows -= for_a_row(mean, width, images.device)
    rows /= for_a_row(deviation, width, images.device)
    # In memory the channels stay last, which makes convolutions faster.
    return rows.view(images.shape).permute(0, 3, 1, 2)


@cache
def for_a_row(by_channel: tuple, width: int, device: torch.device) -> Tensor:
    """Cached, because copying to a GPU at each step would wait for it, as torchvision does."""
    return torch.tensor([255 * value for value in by_channel] * width, device=device)
