import json

import pytest

from tests.support import mlp
from tests.support.recipes import (
    CLOSE,
    assert_identical,
    assert_metrics,
    global_batches,
    metrics,
    watch,
)

RECIPE = "keras_custom_loop"
# At a patience of 2, rank 0 alone would stop after epoch 3, rank 1 after 7, and rank 2 never.
# The sums are 30, 28, 27, 28, 30: the best epoch is 3, and the last is 5.
LOSSES = [[9, 10, 12, 15, 19, 20, 21, 22, 23], [9, 7, 5, 4, 3, 4, 5, 6, 7], list(range(12, 3, -1))]


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch(
        "custom_loop", recipe, tmp_path_factory.mktemp("loop"), json.dumps(LOSSES), ranks=3
    )


def test_it_matches_a_single_process(run):
    ranks = run.notes["plain"]
    network, steps = mlp.Network(ranks[0]["start"]), global_batches(r["batches"] for r in ranks)
    assert len(steps) == 20
    for line, epoch in zip(metrics(run.folder / "plain"), (steps[:10], steps[10:]), strict=True):
        assert len({sample for step in epoch for sample in step}) == 6000
        for samples in epoch:
            network.step(network.gradients(samples), lr=0.06)
        assert_metrics(line, network, 6000)
    assert_identical(rank["end"] for rank in ranks)
    assert network.distance(ranks[0]["end"]) < CLOSE


def test_all_stop_in_the_same_epoch_though_their_own_losses_disagree(run):
    assert [len(rank["epochs"]) for rank in run.notes["dealt"]] == [5, 5, 5]
    logged = [line["val_loss"] * 1001 for line in metrics(run.folder / "dealt")]
    assert logged == pytest.approx([30, 28, 27, 28, 30])
    for rank in run.notes["dealt"]:
        assert_identical([rank["end"], rank["saved"], rank["epochs"][2]])
    assert run.lines(0)[-1] == "Stopped after epoch 5, and saved the weights of epoch 3."
