"""Ten steps on three ranks, of eight images each."""

import numpy as np
import pytest

from tests.support.recipes import APART, EQUAL, distances, metrics, watch

RECIPE = "pytorch_contrastive"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("contrastive", recipe, tmp_path_factory.mktemp("contrastive"), ranks=3)


def test_it_matches_a_single_process(run):
    seen = run.notes["right"][0]
    assert distances(run)["right"] < EQUAL and seen["statistics"] < EQUAL
    assert seen["views"] == 10 * 3 * 8 * 2
    (line,) = metrics(run.folder / "right")
    assert line["train_loss"] == pytest.approx(np.mean(seen["losses"]), rel=EQUAL)


@pytest.mark.parametrize("trap", ["average", "own-rows", "local-batch-norm"])
def test_each_trap_gives_another_model(run, trap):
    assert distances(run)[trap] > APART
