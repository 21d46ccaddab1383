import pytest

from tests.support.recipes import APART, EQUAL, distances, metrics, watch

RECIPE = "pytorch_sharded_optimizer"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("sharded_optimizer", recipe, tmp_path_factory.mktemp("sharded"), ranks=3)


def test_it_matches_a_single_process_over_a_resume(run):
    assert distances(run)["right"] < EQUAL


@pytest.mark.parametrize("trap", ["own-norm", "no-allgather", "no-scatter"])
def test_each_collective_is_needed(run, trap):
    assert distances(run)[trap] > APART


def test_a_rank_holds_a_third_of_the_state(run):
    two_moments_in_float64 = 2 * 8 / 1e6
    megabytes = metrics(run.folder / "right")[0]["optimizer_megabytes"]
    assert megabytes == pytest.approx(2420 * two_moments_in_float64)


@pytest.mark.full
def test_the_checkpoint_of_three_ranks_resumes_on_two(run, recipe):
    moved = watch("sharded_optimizer", recipe, run.folder)
    assert [line["world_size"] for line in metrics(run.folder / "first-epoch")] == [3, 2]
    assert distances(moved)["moved"] < EQUAL
