"""Each script's crops, and the way from its flags and its sampler to them."""

import os

import numpy as np
import pytest
from PIL import Image

from hvd_utils.images.decoding import UnreadableImageError
from tests.support.photos import noise, save, smooth


def test_the_centre_crop_is_a_resize_to_256_and_a_crop_of_224(example):
    rng = np.random.default_rng(0)
    for width, height in [(256, 256), (341, 256), *rng.integers(20, 700, (20, 2)).tolist()]:
        image = noise(width, height)
        size = [int(256 * side / min(width, height)) for side in (width, height)]
        x, y = (round((side - 224) / 2) for side in size)
        whole = np.asarray(image.resize(size, Image.Resampling.BILINEAR), int)
        crop = np.asarray(example.centre_crop(image, 224))
        assert np.abs(crop - whole[y : y + 224, x : x + 224]).max() <= 2


def test_random_crops_span_the_recipes_areas_shapes_and_flips(example):
    """Each pixel's colour is its position, so a crop shows where it came from."""
    y, x = np.mgrid[:256, :256]
    image, rng = Image.fromarray(np.dstack([x, y, x]).astype(np.uint8)), np.random.default_rng(0)
    crops = np.array([np.asarray(example.random_crop(image, 64, rng)) for _ in range(500)], float)
    width, height, _ = (crops[:, -1, -1] - crops[:, 0, 0]).T * 64 / 63
    area, ratio = abs(width) * height / 256**2, abs(width) / height
    assert 0.075 < area.min() < 0.1 and 0.9 < area.max() < 1.01
    assert 0.73 < ratio.min() < 0.78 and 1.29 < ratio.max() < 1.37
    assert 0.43 < (width < 0).mean() < 0.57 and crops[:, 0, 0, 1].max() > 150


@pytest.mark.parametrize("size", [(90, 70), (500, 375), (2000, 1500)])
def test_a_jpeg_that_is_decoded_in_part_gives_the_crops_of_a_whole_one(images_in, tmp_path, size):
    path = save(tmp_path / "jpeg/a/1.jpg", smooth(*size), format="JPEG", quality=95)
    save(tmp_path / "png/a/1.png", Image.open(path))
    in_part, whole = (images_in(tmp_path / kind, "--image-size", 64) for kind in ("jpeg", "png"))
    differences = [
        np.abs(in_part[0, epoch][0].astype(int) - whole[0, epoch][0]).mean() for epoch in range(8)
    ]
    assert max(differences) < 3
    assert max(differences) > 0 or size == (90, 70), "the decoder has reduced the large ones"
    assert np.array_equal(in_part[0][0], whole[0][0]), "validation reads the whole image"


@pytest.mark.parametrize("side", [100, 200, 600])
def test_a_crop_is_antialiased_as_much_as_in_pillow(example, side):
    """Noise loses its contrast as it shrinks. Plain interpolation would keep most of it."""
    image, rng = noise(side, side), np.random.default_rng(0)
    crops = [np.asarray(example.random_crop(image, 32, rng)) for _ in range(40)]
    whole = np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR))
    assert min(map(np.std, crops)) == pytest.approx(whole.std(), rel=0.2)


def test_crops_differ_between_images_epochs_and_seeds_and_repeat(example, images_in, tmp_path):
    for number in range(8):
        save(tmp_path / f"a/{number}.png", noise(50, 40))  # the same image

    def crops(seed, epoch):
        dataset = images_in(tmp_path, "--image-size", 8, "--seed", seed)
        sampler = example.ShardSampler(8, 2, seed)
        sampler.set_epoch(epoch)
        return [dataset[key][0].tobytes() for batch in sampler for key in batch]

    assert len({crop for seed in (0, 1) for epoch in (0, 1) for crop in crops(seed, epoch)}) == 32
    assert crops(1, 1) == crops(1, 1)


def test_the_smallest_and_the_longest_images_can_be_cropped(images_in, tmp_path):
    for height in (1, 9000):
        save(tmp_path / f"a/{height}.png", Image.new("RGB", (1, height), (255, 128, 0)))
    dataset = images_in(tmp_path, "--image-size", 16)
    for key in (0, 1, (0, 0), (1, 0), (1, 1)):
        assert np.array_equal(dataset[key][0], np.full((16, 16, 3), (255, 128, 0)))


def test_the_scripts_white_is_the_one_that_counts(example, images_in, tmp_path, monkeypatch):
    save(tmp_path / "a/1.tif", Image.new("F", (8, 8), 200), format="TIFF")
    monkeypatch.setattr(example, "WHITE", 1000)
    pixels, _ = images_in(tmp_path, "--image-size", 4)[0]
    assert np.all(pixels == 51)


def test_the_framework_has_not_told_pillow_to_accept_cut_off_images(images_in, tmp_path):
    path = save(tmp_path / "a/1.jpg", noise(64, 64), format="JPEG")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UnreadableImageError, match="truncated"):
        images_in(tmp_path)[0]
