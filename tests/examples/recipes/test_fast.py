"""pytorch_fast_mnist against its twin."""

import shutil

import pytest

from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, RECIPES
from tests.support.sources import definitions

RECIPE, TWIN = "pytorch_fast_mnist", ALL_SCRIPTS["pytorch_mnist"]


def test_it_differs_from_its_twin_only_in_the_model_and_the_averaging():
    ours, theirs = (definitions(s.path.read_text()) for s in (RECIPES[RECIPE], TWIN))
    differ = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    assert differ == {"build_model", "average_gradients", "as_stored", "main", "train"}


def test_it_has_its_twins_losses(recipe, exact_run):
    assert_same_training(exact_run(recipe, 2, 1).metrics, exact_run(TWIN, 2, 2).metrics[:1])


@pytest.mark.full
def test_each_twin_resumes_the_other(recipe, exact_run, tmp_path):
    for first, second in ((TWIN, recipe), (recipe, TWIN)):
        folder = shutil.copytree(exact_run(first, 2, 1).folder, tmp_path / first.path.stem)
        resumed = train_exactly(second.path, folder, "--resume", ranks=3, epochs=2).ok()
        assert_same_training(resumed.metrics, exact_run(TWIN, 2, 2).metrics)
