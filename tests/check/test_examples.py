"""No false alarm on any example or recipe."""

import pytest

from hvdbook.content import catalog
from tests.check.running import check
from tests.conftest import set_up
from tests.support import photos
from tests.support.jobs import IMAGENET

SMALL_IMAGENET = ["--synthetic", "--batch-size", 4, "--image-size", 64, "--steps-per-epoch", 4]
IN_CI = {"pytorch_uneven"}  # the steps that a rank misses in join() could pass for a fault


def case(name):
    return pytest.param(name, marks=pytest.mark.more if name in IN_CI else pytest.mark.full)


@pytest.mark.full
@pytest.mark.parametrize("name", IMAGENET)
def test_an_imagenet_scripts_augmented_images_are_told_apart(name, tmp_path):
    set_up(IMAGENET[name].framework)
    photos.write_digits(tmp_path, train=160, val=10)
    flags = ["--train-dir", "train", "--val-dir", "val", "--batch-size", 8, "--image-size", 64]
    report = check(name, "--no-cuda", "--epochs", 2, "--steps", 20, *flags, cwd=tmp_path)
    assert {"same-data", "no-reshuffle"} <= report.gives({}).names("checked")


@pytest.mark.parametrize("name", [case(name) for name in catalog.examples()])
def test_an_example_passes(name, tmp_path):
    set_up(catalog.examples()[name].framework)
    flags = ["--no-cuda", "--epochs", 2, *["--mpi"] * (name == "pytorch_adasum")]
    flags += SMALL_IMAGENET * name.endswith("_imagenet")
    report = check(name, *flags, cwd=tmp_path).gives({})
    assert {"no-broadcast", "not-averaged", "shared-file", "stall"} <= report.names("checked")
    assert list(tmp_path.iterdir()) == []
