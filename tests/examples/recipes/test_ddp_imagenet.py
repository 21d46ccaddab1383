"""pytorch_ddp_imagenet against its twin."""

import pytest

from tests.examples.imagenet.conftest import train_and_keep
from tests.support import photos
from tests.support.jobs import ALL_IMAGENET, train
from tests.support.weights import checkpoint

RECIPE, TWIN = "pytorch_ddp_imagenet", ALL_IMAGENET["pytorch_imagenet"]
SAME = ["epoch", "step", "lr", "train_loss", "val_loss", "val_accuracy", "val_samples"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """With BatchNorm, dropout and accumulation."""
    digits = photos.write_digits(tmp_path_factory.mktemp("digits"), train=65, val=11)
    small = photos.small(TWIN, digits)
    return [*small, "--batch-size", 8, "--batches-per-allreduce", 2, "--lr", 1e-3]


def assert_same(ours, theirs, keys=SAME):
    assert list(ours) == list(theirs)
    assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys], rel=1e-4)


def test_it_resumes_its_twins_run_with_the_same_results(recipe, flags, tmp_path):
    twin = train_and_keep(TWIN, tmp_path, flags, epochs=2)
    resumed = train(recipe.path, twin.earlier, *twin.flags, "--resume").ok()
    assert "/torchrun.py " in resumed.output.splitlines()[0] and "Resuming" in resumed.output
    assert_same(resumed.metrics[-1], twin.metrics[-1])


@pytest.mark.full
def test_its_twin_resumes_its_run_and_it_scores_its_own_model(recipe, flags, tmp_path):
    ours = train_and_keep(recipe, tmp_path, flags, epochs=2)
    twin = train(TWIN.path, ours.earlier, *ours.flags, "--resume").ok()
    assert_same(twin.metrics[-1], ours.metrics[-1])
    scoring = ["--evaluate", "--weights", checkpoint(ours.folder), "--val-batch-size", 4]
    (scores,) = train(recipe.path, tmp_path / "scores", *flags, *scoring, ranks=3).ok().metrics
    assert scores["val_loss"] == pytest.approx(ours.metrics[-1]["val_loss"], rel=1e-5)
