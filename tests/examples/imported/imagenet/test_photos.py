"""Reading and cropping."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.photos import noise, save

ORANGE, GREY, WHITE = (255, 128, 0), (100, 100, 100), (255, 255, 255)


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
def test_whatever_is_named_jpeg_gives_its_colour(photos_in, tmp_path, image, kind, colour):
    save(tmp_path / "a/1.JPEG", image, format=kind)
    for epoch in (None, 0, 1):
        images, _ = photos_in(tmp_path, "--image-size", 16)[[0], epoch]
        assert (images.shape, images.dtype) == ((1, 16, 16, 3), np.uint8)
        assert np.abs(images - np.array(colour)).max() <= 3


def test_a_phones_photo_stands_upright_and_damaged_tags_do_no_harm(example, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save(tmp_path / "turned", photo := noise(6, 4), exif=exif)
    assert np.array_equal(example.read_photo(tmp_path, "turned"), np.rot90(photo, -1))
    save(tmp_path / "odd", photo, exif=b"Exif\0\0nonsense")
    assert np.array_equal(example.read_photo(tmp_path, "odd"), photo)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
def test_a_cut_off_photo_is_named(example, tmp_path, kind, share):
    path = save(tmp_path / "1.jpg", noise(64, 64), format=kind)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(example.BadPhoto, match=f"Cannot read {path}: .* Replace or remove it"):
        example.read_photo(tmp_path, "1.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_955, 100_000])
def test_a_huge_photo_is_refused_by_its_header(example, tmp_path, side):
    data = save(path := tmp_path / "1.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(example.BadPhoto, match=r"1\.png: .*limit of \d+ pixels"):
        example.read_photo(tmp_path, "1.png")


def test_the_centre_crop_is_a_resize_to_256_and_a_crop_of_224(example):
    rng = np.random.default_rng(0)
    for width, height in [(256, 256), (341, 256), *rng.integers(20, 700, (20, 2)).tolist()]:
        photo = noise(width, height)
        size = [int(256 * side / min(width, height)) for side in (width, height)]
        x, y = (round((side - 224) / 2) for side in size)
        whole = np.asarray(photo.resize(size, Image.Resampling.BILINEAR), int)
        crop = np.asarray(example.centre_crop(photo, 224))
        assert np.abs(crop - whole[y : y + 224, x : x + 224]).max() <= 2


def test_random_crops_span_the_recipes_areas_shapes_and_flips(example):
    """Each pixel's colour is its position, so a crop shows where it came from."""
    y, x = np.mgrid[:256, :256]
    photo, rng = Image.fromarray(np.dstack([x, y, x]).astype(np.uint8)), np.random.default_rng(0)
    crops = np.array([np.asarray(example.random_crop(photo, 64, rng)) for _ in range(500)], float)
    width, height, _ = (crops[:, -1, -1] - crops[:, 0, 0]).T * 64 / 63
    area, ratio = abs(width) * height / 256**2, abs(width) / height
    assert 0.075 < area.min() < 0.1 and 0.9 < area.max() < 1.01
    assert 0.73 < ratio.min() < 0.78 and 1.29 < ratio.max() < 1.37
    assert 0.43 < (width < 0).mean() < 0.57 and crops[:, 0, 0, 1].max() > 150


def test_crops_differ_between_ranks_epochs_and_seeds_and_repeat(example, photos_in, tmp_path):
    for number in range(8):
        save(tmp_path / f"a/{number}.png", noise(50, 40))  # the same photo

    def crops(seed, epoch, rank, workers):
        photos = photos_in(tmp_path, "--image-size", 8, "--seed", seed, "--workers", workers)
        batches = example.load(photos, example.shard(8, 2, seed, epoch, rank, 2), epoch)
        return [np.asarray(image).tobytes() for images, _ in batches for image in images]

    cases = [(seed, epoch, rank) for seed in (0, 1) for epoch in (0, 1) for rank in (0, 1)]
    assert len({crop for case in cases for crop in crops(*case, workers=0)}) == 32
    assert crops(1, 1, 1, workers=0) == crops(1, 1, 1, workers=2)


def test_the_loader_reads_only_a_little_ahead(example, photos_in, tmp_path):
    paths = [save(tmp_path / f"a/{number:02}.png") for number in range(40)]
    photos = photos_in(tmp_path, "--image-size", 8, "--workers", 2)
    batches = example.load(photos, np.arange(40).reshape(40, 1), None)
    next(batches)
    for path in paths[8:]:
        save(path, Image.new("RGB", (8, 8), "blue"))
    assert [int(images[0, 0, 0, 2]) for images, _ in batches] == [0] * 7 + [255] * 32


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 65535)])
def test_tiffs_of_floats_or_32_bits_share_one_scale(example, tmp_path, monkeypatch, dtype, white):
    if white != 1:
        monkeypatch.setattr(example, "WHITE", white)
    for greys in np.array([[[0, 51, 102, 204]], [[0, 0, 1, 1]]]):  # a bright and a dark image
        image = Image.fromarray((greys * white / 255).astype(dtype))
        save(tmp_path / "1.tif", image, format="TIFF")
        assert np.array_equal(example.read_photo(tmp_path, "1.tif"), np.dstack([greys] * 3))


@pytest.mark.parametrize("values", [[-1, 1], [0, 200], [0, 60000], [0, np.nan]])
def test_one_on_another_scale_is_named(example, tmp_path, values):
    save(tmp_path / "1.tif", Image.fromarray(np.array([values], "float32")), format="TIFF")
    with pytest.raises(example.BadPhoto, match=r"1\.tif: its values.* set WHITE"):
        example.read_photo(tmp_path, "1.tif")


def test_a_png_with_a_large_colour_profile_is_read(example, tmp_path):
    Image.new("RGB", (4, 4), ORANGE).save(tmp_path / "1.png", icc_profile=bytes(2 * 2**20))
    assert example.read_photo(tmp_path, "1.png").getpixel((0, 0)) == ORANGE
