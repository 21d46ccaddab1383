"""In the toys x is 1 on rank 0 and 3 on rank 1, the loss is (w - x)^2 / 2, and the rate 0.1."""

import itertools

import pytest

from tests.support import mlp
from tests.support.jobs import hvdbook, train, write
from tests.support.recipes import (
    CLOSE,
    assert_identical,
    assert_metrics,
    global_batches,
    metrics,
    watch,
    without,
)

RECIPE = "pytorch_lightning_mnist"
ALONE = ["--no-cuda", "--epochs", 2, "--batch-size", 500, "--lr", 0.04]
ALONE += ["--batches-per-allreduce", 2, "--clip", 0.3]


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("lightning_mnist", recipe, tmp_path_factory.mktemp("lightning"))


def toys(run, name, key):
    return [rank[name][key] for rank in run.notes["toys"]]


def test_rank_and_size_are_right_as_soon_as_the_trainer_exists(run):
    assert toys(run, "plain", "early") == [("HorovodStrategy", 0, 2), ("HorovodStrategy", 1, 2)]


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("plain", [0.38, 0.1, 0]),  # 0.2 and then 0.38; `rare` gets half of one rank's gradient
        ("accumulated", [0.38, 0.1, 0]),
        ("clipped", [0.15, 0.05, 0]),  # the mean of 2 is cut to 1.5; cut first, it would be 1.25
        ("pair", [0.15, 0.185, 0]),  # the second follows what the first has left: 2 - 0.15
    ],
)
def test_a_toy_gives_the_value_worked_out_by_hand(run, name, weights):
    assert toys(run, name, "weights") == [pytest.approx(weights)] * 2
    assert toys(run, name, "idle_grad") == [None, None], "or weight decay would move it"


def test_masks_bfloat16_and_channels_last_are_sent_too(run):
    assert toys(run, "plain", "odd") == [[True, pytest.approx(0.4, rel=0.01)]] * 2


def test_sync_dist_and_torchmetrics_cover_all_ranks(run):
    logged = {"sum": 4, "mean": 2, "max": 3, "min": 1, "statistic": 2}  # the last is rank 0's
    assert toys(run, "plain", "logged") == [logged] * 2
    assert toys(run, "plain", "gathered") == [([1, 3, 3], [0, 1])] * 2


def test_only_rank_0_logs_and_saves(run):
    assert [rank["writes"] for rank in run.notes["whole"]] == [["metrics", "checkpoint"] * 2, []]
    assert list(run.folder.glob("logs-of-0/**/metrics.csv"))
    assert not list(run.folder.glob("*-of-1")) and not run.lines(1)


def test_the_recipe_matches_a_single_process(run):
    ranks = run.notes["whole"]
    network, steps = mlp.Network(ranks[0]["start"]), global_batches(r["batches"] for r in ranks)
    norms = []
    for line, epoch in zip(metrics(run.folder / "whole"), (steps[:12], steps[12:]), strict=True):
        assert len(set(itertools.chain(*epoch))) == 6000
        for first, second in zip(epoch[::2], epoch[1::2]):
            norms.append(network.step(network.gradients(first + second), lr=0.08, clip=0.3))
        assert_metrics(line, network, 6000)  # of 1001 samples, each counted once
    assert max(norms) > 0.4 and network.distance(ranks[0]["end"]) < CLOSE
    assert_identical(rank["end"] for rank in ranks)


def test_a_resumed_run_equals_an_unbroken_one_without_a_shared_disk(run):
    assert metrics(run.folder / "parts-of-0") == metrics(run.folder / "whole")
    assert_identical(rank["end"] for rank in run.notes["whole"] + run.notes["resumed"])


def assert_same_losses(ours, run, size):
    theirs = [line | {"world_size": size} for line in metrics(run.folder / "whole")]
    assert metrics(ours) == [pytest.approx(line, rel=1e-4) for line in theirs]


def test_without_a_launcher_it_is_plain_lightning(recipe, run, tmp_path):
    code = (
        "import runpy, sys; sys.argv.pop(0); s = runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    code += "; print(type(s['build_trainer'](True).strategy).__name__, s['hvd'].is_initialized())"
    flags = [recipe.path, *ALONE, "--output-dir", tmp_path]
    alone = hvdbook(
        "exec", "pytorch", "--", "python", "-c", code, *flags, cwd=recipe.path.parent
    ).ok()
    assert "SingleDeviceStrategy False" in alone.output
    assert_same_losses(tmp_path, run, size=1)


@pytest.mark.cluster
def test_mpirun_chooses_horovod_too(recipe, run, tmp_path):
    flags = [*ALONE, "--batch-size", 250, "--lr", 0.02, "--output-dir", tmp_path]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    hvdbook("exec", "pytorch", "--", *mpirun, "python", recipe.path, *flags).ok()
    assert_same_losses(tmp_path, run, size=2)


@pytest.mark.full
def test_a_damaged_checkpoint_is_named_and_kept(recipe, tmp_path):
    path = write(tmp_path / "checkpoint.ckpt", "cut off")
    train(recipe.path, tmp_path, "--resume").fails_with(f"Cannot read {path}")
    assert path.read_text() == "cut off"


@pytest.mark.full
def test_left_alone_torchmetrics_covers_one_rank(recipe, tmp_path):
    run = watch("lightning_mnist", without(recipe, tmp_path, "sync_torchmetrics"), tmp_path)
    assert [seen for seen, _ in toys(run, "plain", "gathered")] == [1, [3, 3]]
