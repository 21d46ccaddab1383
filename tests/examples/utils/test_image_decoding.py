"""Decoding images as people have them."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from hvd_utils.images.crops import centre_crop
from hvd_utils.images.decoding import UnreadableImageError, read_image
from tests.support.photos import noise, save

ORANGE, GREY, WHITE = (255, 128, 0), (100, 100, 100), (255, 255, 255)


def read(folder, name, white=1):
    return read_image(lambda: (folder / name).open("rb"), folder / name, white)


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (40, 30), 100), "JPEG", GREY),
        (Image.new("CMYK", (40, 30), (0, 127, 255, 0)), "JPEG", ORANGE),
        (Image.new("RGBA", (40, 30), (*ORANGE, 255)), "PNG", ORANGE),
        (Image.new("RGBA", (40, 30), (0, 0, 0, 0)), "PNG", WHITE),
        (Image.new("LA", (40, 30), (100, 255)), "PNG", GREY),
        (Image.new("I;16", (40, 30), 100 * 257), "PNG", GREY),
        (Image.new("I;16B", (40, 30), 100 * 257), "TIFF", GREY),
        (Image.new("1", (40, 30), 1), "BMP", WHITE),
        (Image.new("RGB", (40, 30), ORANGE), "GIF", ORANGE),
        (Image.new("RGB", (40, 30), ORANGE), "WEBP", ORANGE),
        (Image.new("RGB", (1, 1), ORANGE), "JPEG", ORANGE),
        (Image.new("RGB", (1, 9000), ORANGE), "PNG", ORANGE),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
def test_whatever_is_named_jpeg_gives_its_colour(tmp_path, image, kind, colour):
    save(tmp_path / "1.JPEG", image, format=kind)
    pixels = np.array(centre_crop(read(tmp_path, "1.JPEG"), 16))
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    assert np.abs(pixels - np.array(colour)).max() <= 3


def test_a_phones_photo_stands_upright_and_damaged_tags_do_no_harm(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save(tmp_path / "turned", photo := noise(6, 4), exif=exif)
    assert np.array_equal(read(tmp_path, "turned"), np.rot90(photo, -1))
    save(tmp_path / "odd", photo, exif=b"Exif\0\0nonsense")
    assert np.array_equal(read(tmp_path, "odd"), photo)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
def test_a_cut_off_image_is_named(tmp_path, kind, share):
    path = save(tmp_path / "1.jpg", noise(64, 64), format=kind)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(UnreadableImageError, match=f"Cannot read {path}: .* Replace or remove it"):
        read(tmp_path, "1.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_955, 100_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    data = save(path := tmp_path / "1.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UnreadableImageError, match=r"1\.png: .*limit of \d+ pixels"):
        read(tmp_path, "1.png")


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 65535)])
def test_tiffs_of_floats_or_32_bits_share_one_scale(tmp_path, dtype, white):
    for greys in np.array([[[0, 51, 102, 204]], [[0, 0, 1, 1]]]):  # a bright and a dark image
        image = Image.fromarray((greys * white / 255).astype(dtype))
        save(tmp_path / "1.tif", image, format="TIFF")
        assert np.array_equal(read(tmp_path, "1.tif", white), np.dstack([greys] * 3))


@pytest.mark.parametrize("values", [[-1, 1], [0, 200], [0, 60000], [0, np.nan]])
def test_one_on_another_scale_is_named(tmp_path, values):
    save(tmp_path / "1.tif", Image.fromarray(np.array([values], "float32")), format="TIFF")
    with pytest.raises(UnreadableImageError, match=r"1\.tif: its values.* set WHITE"):
        read(tmp_path, "1.tif")


def test_a_png_with_a_large_colour_profile_is_read(tmp_path):
    Image.new("RGB", (4, 4), ORANGE).save(tmp_path / "1.png", icc_profile=bytes(2 * 2**20))
    assert read(tmp_path, "1.png").getpixel((0, 0)) == ORANGE
