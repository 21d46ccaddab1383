"""Eleven steps an epoch, the last of them with a single sample."""

import itertools
import shutil
import signal
import zlib

import pytest

from tests.support import mlp
from tests.support.jobs import finish, hvdbook, started, train, wait_until, write
from tests.support.recipes import (
    CLOSE,
    assert_identical,
    assert_metrics,
    global_batches,
    metrics,
    notes,
    watch,
    words,
)

RECIPE = "pytorch_preemption"
FLAGS = "--epochs", 2, "--batch-size", 300
# Users hold such files, so this layout never changes.
OLD_CHECKPOINT = """
import sys, torch
shapes = {"0.weight": (128, 784), "0.bias": (128,), "2.weight": (10, 128), "2.bias": (10,)}
model = {name: torch.full(shape, 0.001) for name, shape in shapes.items()}
momentum = {n: {"momentum_buffer": 2 * weight} for n, weight in enumerate(model.values())}
line = {"epoch": 1, "world_size": 4, "train_loss": 2.5, "val_loss": 2.25, "val_accuracy": 0.125}
at = {"history": [line], "done": 6000, "loss": 3000.0}
content = {"format": int(sys.argv[2]), "model": model, "optimizer": momentum, "at": at}
torch.save(content, sys.argv[1])
"""


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    return watch("preemption", recipe, tmp_path_factory.mktemp("unbroken"), "nobody", 0, *FLAGS)


@pytest.fixture(scope="module")
def preempted(recipe, tmp_path_factory):
    """The launcher got SIGTERM during step 4, and then rank 1 alone during step 14."""
    folder = tmp_path_factory.mktemp("preempted")
    first = terminate(recipe, folder)
    second = hvdbook(*words("preemption", recipe, folder, 1, 10, *FLAGS, "--resume"))
    second.notes = notes(folder)
    return folder, first, second


def terminate(recipe, folder, *flags, **options):
    launch = words("preemption", recipe, folder, "launcher", 4, *FLAGS, *flags)
    with started(*launch, **options) as process:
        wait_until(lambda: len(list(folder.glob("ready*"))) == 2 or process.poll() is not None)
        process.terminate()
        run = finish(process)
    run.notes = notes(folder)
    assert run.status == -signal.SIGTERM and "Saved 2400 samples into epoch 1." in run.output
    return run


def test_an_unbroken_run_matches_a_single_process(unbroken):
    ranks = unbroken.notes["run"]
    network, steps = mlp.Network(ranks[0]["start"]), global_batches(r["batches"] for r in ranks)
    for line, epoch in zip(metrics(unbroken.folder / "run"), (steps[:11], steps[11:]), strict=True):
        assert sorted(itertools.chain(*epoch)) == list(range(6001))
        for samples in epoch:
            network.step(network.gradients(samples, divisor=600), lr=0.04)
        assert_metrics(line, network, 6001)
    assert network.distance(ranks[0]["end"]) < CLOSE


def test_all_stop_at_one_step_and_the_job_does_not_look_finished(preempted):
    _, first, second = preempted
    assert [len(rank["batches"]) for rank in first.notes["run"]] == [4, 4]
    assert [len(rank["batches"]) for rank in second.notes["run"]] == [10, 10]
    assert second.fails_with("Saved 1800 samples into epoch 2.").status == 143


def test_a_run_that_was_stopped_twice_equals_an_unbroken_one(recipe, unbroken, preempted, tmp_path):
    shutil.copytree(preempted[0] / "run", tmp_path / "run")
    last = watch("preemption", recipe, tmp_path, "nobody", 0, *FLAGS, "--resume")
    assert metrics(tmp_path / "run") == metrics(unbroken.folder / "run")
    assert_identical(run.notes["run"][1]["end"] for run in (last, unbroken))


@pytest.mark.full
def test_it_resumes_on_another_number_of_ranks(recipe, unbroken, preempted, tmp_path):
    folder = shutil.copytree(preempted[0] / "run", tmp_path / "run")
    flags = "--resume", "--epochs", 2, "--batch-size", 200, "--lr", 0.04 / 3
    ours, theirs = train(recipe.path, folder, *flags, ranks=3).ok().metrics[1], {"world_size": 3}
    assert ours == pytest.approx(metrics(unbroken.folder / "run")[1] | theirs, rel=1e-4)


@pytest.mark.cluster
def test_under_mpi_a_signal_to_the_launcher_saves_too(recipe, tmp_path):
    terminate(recipe, tmp_path, "--mpi")
    assert (tmp_path / "run/checkpoint.pt").exists()


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_checkpoint_of_an_older_format_opens_whole(recipe, tmp_path, version):
    path = write(tmp_path / "run/checkpoint.pt", "")
    hvdbook("exec", "pytorch", "--", "python", "-c", OLD_CHECKPOINT, path, version).ok()
    if version == 2:
        content = path.read_bytes()
        path.write_bytes(content + b"\ncrc32 %08x\n" % zlib.crc32(content))
    (rank,) = watch("preemption", recipe, tmp_path, "", 0, *FLAGS, "--resume", ranks=1).notes["run"]
    network = mlp.Network([0 * weight + 0.001 for weight in rank["start"]])
    network.momentum = [2 * weight for weight in network.weights]
    (samples,) = rank["batches"]
    network.step(network.gradients(samples, divisor=300), lr=0.02)
    assert len(samples) == 1 and network.distance(rank["end"]) < CLOSE
    old, new = metrics(tmp_path / "run")
    assert old["val_loss"] == 2.25
    assert new["train_loss"] == pytest.approx((3000 + network.losses[0]) / 6001)


@pytest.mark.full
def test_a_damaged_checkpoint_is_named_and_kept(recipe, tmp_path):
    path = write(tmp_path / "checkpoint.pt", "cut off")
    train(recipe.path, tmp_path, "--resume").fails_with(f"Cannot use {path}")
    assert path.read_text() == "cut off"
