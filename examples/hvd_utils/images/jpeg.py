"""Decodes no more of a JPEG than a crop needs. Decoding is most of the work of loading an image."""

from __future__ import annotations

import math
import struct

from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from hvd_utils.images.decoding import MAX_PIXELS

Box = tuple[float, float, float, float]  # left, top, right and bottom
REDUCTIONS = (8, 4, 2)  # the decoder can divide the sides by these, and does less work then
END_MARKER = b"\xff\xd9"
MARGIN = 16  # rows below a crop, as colours are interpolated from the next row


def is_plain_jpeg(image: Image.Image) -> bool:
    """Whether the image needs none of read_image's conversions and checks."""
    return (
        isinstance(image, JpegImageFile)
        and image.mode == "RGB"
        and image.width * image.height <= MAX_PIXELS
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    )


def cut_out(image: Image.Image, box: Box, side: int) -> Image.Image:
    """This part of the image. It may come out smaller, but is never made smaller than `side`."""
    reduction = 1
    if isinstance(image, JpegImageFile) and image.tile:  # it is not decoded yet
        left, top, right, bottom = box
        spare = min(right - left, bottom - top) / side
        reduction = next((each for each in REDUCTIONS if each <= spare), 1)
        image = decode(image, min(int(bottom) + MARGIN, image.height), reduction)
    left, top, right, bottom = (round(edge / reduction) for edge in box)
    left = min(left, image.width - 1)  # at least one pixel is left of a tiny image
    top = min(top, image.height - 1)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def decode(image: JpegImageFile, rows: int, reduction: int) -> Image.Image:
    """The first rows. A JPEG is decoded from the top, and as far as the height in its header."""
    assert image.fp
    image.fp.seek(0)
    content = image.fp.read()
    if not content.endswith(END_MARKER):  # it may be cut off, which only its last rows would show
        rows = image.height
    true_header = frame_header(image.width, image.height)
    content = content.replace(true_header, frame_header(image.width, rows), 1)
    size = math.ceil(image.width / reduction), math.ceil(rows / reduction)
    return Image.frombytes("RGB", size, content, "jpeg", "RGB", "", reduction)


def frame_header(width: int, height: int) -> bytes:
    length, bits, channels = 17, 8, 3
    return struct.pack(">HBHHB", length, bits, height, width, channels)
