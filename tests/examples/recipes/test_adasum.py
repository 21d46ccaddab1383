import numpy as np
import pytest

from tests.support import mlp
from tests.support.jobs import train
from tests.support.recipes import CLOSE, assert_identical, watch

RECIPE = "pytorch_adasum"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("adasum", recipe, tmp_path_factory.mktemp("adasum"), "--mpi")


@pytest.mark.cluster
def test_two_ranks_give_the_values_worked_out_by_hand(run):
    """Rank 0's update is (0.1, 0). Rank 1's is (0.2, 0), (0, 0.2) or (0.1, 0.1)."""
    for toys in run.notes["toys"]:
        assert toys["parallel"] == pytest.approx([0.15, 0])
        assert toys["orthogonal"] == pytest.approx([0.1, 0.2])
        assert toys["between"] == pytest.approx([0.125, 0.075])  # 1/2 and 3/4 of them


@pytest.mark.cluster
def test_the_recipe_combines_each_layers_updates_at_the_unscaled_rate(run):
    ranks = run.notes["mnist"]
    networks = [mlp.Network(ranks[0]["start"]) for _ in ranks]
    for batches in zip(*(rank["batches"] for rank in ranks)):
        before = [weight.copy() for weight in networks[0].weights]
        for network, samples in zip(networks, batches):
            network.step(network.gradients(samples), lr=0.02)
        for old, ours, theirs in zip(before, *(network.weights for network in networks)):
            a, b = ours - old, theirs - old
            shares = [1 - np.vdot(a, b) / (2 * np.vdot(x, x)) for x in (a, b)]
            ours[...] = theirs[...] = old + shares[0] * a + shares[1] * b
    assert_identical(rank["end"] for rank in ranks)
    assert networks[0].distance(ranks[0]["end"]) < CLOSE


def test_under_gloo_it_asks_for_mpi(recipe, tmp_path):
    train(recipe.path, tmp_path).fails_with("Adasum needs MPI", "--mpi")


@pytest.mark.cluster
def test_three_ranks_are_refused(recipe, tmp_path):
    train(recipe.path, tmp_path, "--mpi", ranks=3).fails_with("a power of two, and has 3")
