import numpy as np
import pytest
from PIL import Image

from benchmarks.edits import Copy
from tests.support import mlp
from tests.support.jobs import train
from tests.support.recipes import assert_identical, edited, metrics, watch

RECIPE = "pytorch_gan"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("gan", recipe, tmp_path_factory.mktemp("gan"))


@pytest.mark.parametrize("model", [0, 1], ids=["discriminator", "generator"])
def test_each_model_matches_a_single_process(run, model):
    first = run.notes["gan"][0]
    assert_identical(rank["ours"][model] for rank in run.notes["gan"])
    assert mlp.distance(*(first[key][model] for key in ("ours", "plain", "start"))) < 1e-6
    means = np.reshape(first["losses"], (2, 10, 2)).mean(1)[:, model]
    logged = [line[["d_loss", "g_loss"][model]] for line in metrics(run.folder / "gan")]
    assert logged == pytest.approx(means, rel=1e-6)


def test_the_ranks_share_neither_images_nor_noise(run):
    assert run.notes["gan"][0]["distinct"] == [[600, 600]] * 20


def test_a_grid_of_64_different_samples_is_saved(run):
    grid = np.array(Image.open(run.folder / "gan/samples.png").convert("L"))
    assert grid.shape == (8 * 30 + 2,) * 2
    tiles = grid[2:, 2:].reshape(8, 30, 8, 30)[:, :28, :, :28].swapaxes(1, 2).reshape(64, -1)
    assert len(np.unique(tiles, axis=0)) == 64
    drawn_by_one_process = (run.notes["gan"][0]["grid"] + 1) / 2 * 255
    assert np.abs(tiles - drawn_by_one_process).max() < 0.51


def with_both_models_in_one_pass(copy):
    return copy.drop_keyword("g_loss.backward", "inputs")


def with_two_passes(copy):
    twice = "(d_loss / 2).backward(retain_graph=True)\n(d_loss / 2).backward()"
    return copy.replace("d_loss.backward", twice)


@pytest.mark.full
@pytest.mark.parametrize("edit", [with_both_models_in_one_pass, with_two_passes])
def test_the_pages_traps_cost_only_time(recipe, tmp_path, edit):
    paths = recipe.path, edited(recipe, tmp_path, edit(Copy(recipe.path))).path
    plain, wasteful = (
        train(path, tmp_path / str(number), "--epochs", 1, "--batch-size", 300).ok().metrics[0]
        for number, path in enumerate(paths)
    )
    for loss in ("d_loss", "g_loss"):
        assert wasteful[loss] == pytest.approx(plain[loss], rel=1e-4)
