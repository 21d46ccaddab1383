"""pytorch_fast_mnist against its twin."""

import shutil

import pytest

from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, RECIPES, SAMPLE, write
from tests.support.sources import definitions

RECIPE, TWIN = "pytorch_fast_mnist", ALL_SCRIPTS["pytorch_mnist"]


def test_it_differs_from_its_twin_only_in_the_model_and_the_optimizer():
    ours, theirs = (definitions(s.path.read_text()) for s in (RECIPES[RECIPE], TWIN))
    differ = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    assert differ == {"build_model", "build_optimizer", "FlatSGD", "as_stored", "main"}


@pytest.mark.full
def test_it_has_its_twins_losses_and_each_resumes_the_other(recipe, exact_run, tmp_path):
    twin = exact_run(TWIN, 2, 2).metrics
    assert_same_training(train_exactly(recipe.path, tmp_path / "ours").ok().metrics, twin[:1])
    theirs = shutil.copytree(exact_run(TWIN, 2, 1).folder, tmp_path / "theirs")
    for script, folder in ((recipe, theirs), (TWIN, tmp_path / "ours")):
        resumed = train_exactly(script.path, folder, "--resume", ranks=3, epochs=2).ok()
        assert_same_training(resumed.metrics, twin)


def test_it_still_averages_after_the_models_own_zero_grad(recipe, exact_run, tmp_path):
    text = recipe.path.read_text()
    assert text.count("optimizer.zero_grad()") == 1
    path = write(tmp_path / "mine.py", text.replace("optimizer.zero_grad()", "model.zero_grad()"))
    run = train_exactly(path, tmp_path / "run", "--data-dir", SAMPLE).ok()
    assert_same_training(run.metrics, exact_run(TWIN, 2, 1).metrics)
