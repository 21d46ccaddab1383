"""A training crop decodes only a part of a plain JPEG, and gives the pixels of a full read."""

import os
from argparse import Namespace

import numpy as np
import pytest
from PIL import Image

from hvd_utils.images.crops import centre_crop
from hvd_utils.images.datasets import Transforms, load_images
from hvd_utils.images.decoding import UnreadableImageError, read_image
from hvd_utils.images.jpeg import cut_out
from tests.support.photos import noise, save

WAYS_TO_SAVE = [
    {"subsampling": "4:2:0"},
    {"subsampling": "4:2:2"},
    {"subsampling": "4:4:4", "optimize": True},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"keep_rgb": True},
]


def random_box(rng, width, height):
    (left, right), (top, bottom) = (
        sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (width, height)
    )
    return left, top, right, bottom


@pytest.mark.parametrize("options", WAYS_TO_SAVE, ids=str)
def test_a_part_has_the_pixels_of_the_whole_and_the_rest_stays_undecoded(tmp_path, options):
    rng = np.random.default_rng(0)
    for width, height in rng.integers(1, 200, (30, 2)).tolist():
        path = save(tmp_path / "1.jpg", noise(width, height), format="JPEG", **options)
        box = random_box(rng, width, height)
        with Image.open(path) as image:
            part = cut_out(image, box, side=200)
            assert image.tile
            assert np.array_equal(part, image.crop(box))


@pytest.mark.parametrize("options", WAYS_TO_SAVE, ids=str)
def test_a_large_part_is_reduced_as_far_as_the_side_allows(tmp_path, options):
    rng, reductions = np.random.default_rng(1), set()
    path = save(tmp_path / "1.jpg", noise(401, 303), format="JPEG", **options)
    for _ in range(60):
        box = left, top, right, bottom = random_box(rng, 401, 303)
        shorter = min(right - left, bottom - top)
        reduction = max(each for each in (1, 2, 4, 8) if each == 1 or shorter / each >= 16)
        with Image.open(path) as image:
            part = cut_out(image, box, side=16)
            image.draft(None, (401 // reduction, 303 // reduction))
            assert np.array_equal(part, image.crop([edge / reduction for edge in box]))
        reductions.add(reduction)
    assert reductions == {1, 2, 4, 8}


def first_sample(folder, augment):
    args = Namespace(train_dir=folder, val_dir=folder, synthetic=False, image_size=8, seed=0)
    return load_images(args, [], Transforms(augment, centre_crop, white=1)).training[0, 0][0]


def top_corner(image, side, rng):
    return cut_out(image, (0, 0, side, side), side)


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("mode", "options", "is_lazy"),
    [
        ("RGB", {}, True),
        ("RGB", {"format": "MPO", "save_all": True, "append_images": [noise(40, 64, 1)]}, True),
        ("RGB", turned(), False),
        ("RGB", {"format": "PNG"}, False),
        ("CMYK", {}, False),
        ("L", {}, False),
    ],
)
def test_any_file_gives_the_crop_of_a_full_read(tmp_path, mode, options, is_lazy):
    path = save(tmp_path / "a/1.jpg", noise(40, 64).convert(mode), **{"format": "JPEG"} | options)
    undecoded = []

    def augment(image, side, rng):
        undecoded.append(bool(getattr(image, "tile", None)))
        return top_corner(image, side, rng)

    whole = read_image(lambda: path.open("rb"), path, white=1)
    assert np.array_equal(first_sample(tmp_path, augment), np.asarray(whole)[:8, :8])
    assert undecoded == [is_lazy]


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_file_that_is_cut_off_below_the_crop_is_named_too(tmp_path, share):
    path = save(tmp_path / "a/1.jpg", noise(64, 512), format="JPEG")
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(UnreadableImageError, match=r"1\.jpg: .*truncated"):
        first_sample(tmp_path, top_corner)


def test_a_mistake_in_the_augmentation_is_not_blamed_on_the_file(tmp_path):
    save(tmp_path / "a/1.jpg", format="JPEG")
    with pytest.raises(ZeroDivisionError):
        first_sample(tmp_path, lambda image, side, rng: side / 0)
