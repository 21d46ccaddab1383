"""float16 keeps three digits, so the weights are compared to 2% of the way that they have come."""

import itertools

import numpy as np
import pytest

from tests.support import mlp
from tests.support.recipes import assert_identical, global_batches, metrics, watch

RECIPE, NEAR, FAR = "pytorch_amp", 0.02, 0.06
LR = 0.005 * 2 * 4


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("amp", recipe, tmp_path_factory.mktemp("amp"))


def groups(*ranks):
    batches = global_batches(rank["batches"] for rank in ranks)
    assert len(batches) == 10
    return [list(itertools.chain(*batches[first : first + 4])) for first in (0, 4, 8)]


def test_a_short_last_group_counts_as_a_whole_step(run):
    ranks = run.notes["free"]
    assert "torch.float16" in ranks[0]["types"]
    right, wrong = mlp.Network(ranks[0]["start"]), mlp.Network(ranks[0]["start"])
    for group in groups(*ranks):
        right.step(right.gradients(group), LR)
        wrong.step(wrong.gradients(group, divisor=2400), LR)
    assert_identical(rank["end"] for rank in ranks)
    assert right.distance(ranks[0]["end"]) < NEAR and wrong.distance(ranks[0]["end"]) > FAR
    (line,) = metrics(run.folder / "free")
    assert line["train_loss"] == pytest.approx(np.mean(right.losses), rel=1e-3)


def test_clipping_acts_on_the_averaged_and_unscaled_gradient(run):
    ranks = run.notes["clipped"]
    network = mlp.Network(ranks[0]["start"])
    assert all(network.step(network.gradients(g), LR, clip=0.1) > 0.2 for g in groups(*ranks))
    assert network.distance(ranks[0]["end"]) < NEAR
    # Gradients that were clipped to 0.1 on each rank, and point apart, would average to less.
    first = np.concatenate(
        [(a - b).ravel() for a, b in zip(ranks[0]["steps"][0][0], network.start)]
    )
    assert np.linalg.norm(first) == pytest.approx(LR * 0.1, rel=1e-4)
    own = [np.concatenate([g.ravel() for g in network.gradients(groups(r)[0])]) for r in ranks]
    assert np.linalg.norm(sum(g / np.linalg.norm(g) for g in own) / 2) < 0.99


def test_an_overflow_on_one_rank_makes_all_skip(run):
    ranks = run.notes["inf"]
    for rank in ranks:
        weights, scales = zip(*rank["steps"])
        assert scales == (65536, 32768, 32768)
        assert_identical(weights[:2])
    network = mlp.Network(ranks[0]["start"])
    for group in groups(*ranks)[::2]:
        network.step(network.gradients(group), LR)
    assert_identical(rank["end"] for rank in ranks)
    assert network.distance(ranks[0]["end"]) < NEAR
