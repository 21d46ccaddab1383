"""pytorch_ddp_mnist against its twin."""

import shutil

import pytest
from scripts.write_examples import DDP_WORDS

from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, RECIPES, hvdbook, train
from tests.support.sources import definitions

RECIPE, TWIN = "pytorch_ddp_mnist", ALL_SCRIPTS["pytorch_mnist"]


def test_it_differs_from_its_twin_only_where_the_libraries_do():
    source = TWIN.path.read_text()
    for theirs, ours in DDP_WORDS.items():
        source = source.replace(theirs, ours)
    ours, theirs = definitions(RECIPES[RECIPE].path.read_text()), definitions(source)
    differ = {name for name in ours.keys() & theirs if ours[name] != theirs[name]}
    of_the_library = {"sum_over_ranks", "average_statistics", "log_devices", "check_size"}
    assert differ == {"main", "train", *of_the_library}


def test_it_has_its_twins_losses_and_resumes_its_checkpoint(recipe, exact_run, tmp_path):
    twin = exact_run(TWIN, 2, 2)
    fresh = train_exactly(recipe.path, tmp_path / "fresh").ok()
    assert "/torchrun.py " in fresh.output.splitlines()[0]
    assert_same_training(fresh.metrics, twin.metrics[:1])
    assert list(fresh.metrics[0]) == list(twin.metrics[0]) and fresh.metrics[0]["world_size"] == 2

    folder = shutil.copytree(exact_run(TWIN, 2, 1).folder, tmp_path / "resumed")
    resumed = train_exactly(recipe.path, folder, "--resume", ranks=3, epochs=2).ok()
    assert_same_training(resumed.metrics, twin.metrics)


@pytest.mark.full
@pytest.mark.parametrize("recipe", [RECIPE, "pytorch_fast_mnist"], indirect=True)
def test_warm_up_and_half_precision_are_its_twins_too(recipe, tmp_path):
    flags = "--epochs", 1, "--batch-size", 300
    twin = train(TWIN.path, tmp_path / "twin", *flags).ok().metrics
    full = train(recipe.path, tmp_path / "full", *flags).ok().metrics
    half = train(recipe.path, tmp_path / "half", *flags, "--fp16-allreduce").ok().metrics
    assert_same_training(full, twin)
    assert_same_training(half, twin, rel=1e-2)
    assert half[0]["val_loss"] != full[0]["val_loss"]


@pytest.mark.full
def test_it_runs_alone_and_refuses_horovodrun(recipe, exact_run, tmp_path):
    flags = "--epochs 1 --warmup-epochs 0 --batch-size 600 --lr 0.012 --no-cuda --output-dir"
    command = ["python", recipe.path, *flags.split(), tmp_path]
    launched = hvdbook("exec", "pytorch", "--", "horovodrun", "-np", 2, "--gloo", *command)
    launched.fails_with("PyTorch sees 1. Launch with torchrun")
    (alone := hvdbook("exec", "pytorch", "--", *command).ok()).folder = tmp_path
    assert_same_training(alone.metrics, exact_run(TWIN, 1, 1).metrics)
