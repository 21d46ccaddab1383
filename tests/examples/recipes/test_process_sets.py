import pytest

from tests.support.jobs import train
from tests.support.recipes import APART, CLOSE, distances, metrics, watch

RECIPE = "pytorch_process_sets"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("process_sets", recipe, tmp_path_factory.mktemp("sets"), ranks=3)


def test_each_model_matches_a_single_process(run):
    assert run.notes["right"][0]["members"] == [[0, 1], [2]]
    assert distances(run)["right"] < CLOSE


def test_rank_0_saves_the_model_of_the_other_group_which_is_better(run):
    narrow, _, wide = run.notes["right"]
    (line,) = metrics(run.folder / "right")
    assert line["best_width"] == 64 and narrow["saved"] < CLOSE
    logged = line["train_loss"], line["val_loss"], line["val_accuracy"]
    assert logged == pytest.approx(wide["scores"], rel=1e-4)
    assert line["val_accuracy_4"] == pytest.approx(narrow["scores"][2])


@pytest.mark.parametrize("trap", ["place", "plain"])
def test_each_trap_gives_another_model(run, trap):
    assert distances(run)[trap] > APART


@pytest.mark.full
def test_the_number_of_ranks_changes_no_result(recipe, tmp_path):
    flags = "--widths", 8, 16, 32, "--epochs", 1, "--batch-size", 500
    alone, *others = (
        train(RECIPE, tmp_path / str(ranks), *flags, ranks=ranks).ok().metrics[0]
        | {"world_size": 0}
        for ranks in (1, 2, 5)
    )
    assert others == [pytest.approx(alone, rel=1e-4)] * 2
