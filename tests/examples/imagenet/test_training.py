"""One run on a folder of digits, and what can be done with its checkpoint."""

import math
import re

import numpy as np
import pytest

from tests.examples.imagenet.conftest import EPOCHS, rate_to_learn, train_and_keep
from tests.support import photos
from tests.support.jobs import hvdbook, train
from tests.support.weights import checkpoint, differing, is_statistic, weights

STEPS = photos.TRAIN // 64


def timeless(metrics):
    return {key: value for key, value in metrics.items() if key != "images_per_second"}


def test_it_learns_by_class_name(learned):
    """Chance is a quarter, and a constant answer scores 42%."""
    assert learned.metrics[-1]["val_accuracy"] > 0.7


def test_metrics(learned):
    keys = "epoch step world_size lr train_loss images_per_second"
    keys += " val_loss val_accuracy val_top5 val_samples"
    assert all(list(line) == keys.split() for line in learned.metrics)
    counts = [
        (m["step"], m["world_size"], m["val_samples"], m["val_top5"]) for m in learned.metrics
    ]
    assert counts == [(STEPS * epoch, 2, photos.VAL, 1) for epoch in range(1, EPOCHS + 1)]


def test_the_optimizer_follows_the_schedule(script, learned):
    falling = [1 + math.cos(math.pi * (epoch - 0.1) / 9) for epoch in range(1, EPOCHS)]
    factors = [line["lr"] / rate_to_learn(script) for line in learned.metrics]
    assert factors == pytest.approx([1.9, *falling], rel=1e-6)


def test_rank_0_alone_prints_the_same_lines_in_every_api(learned, digits):
    devices, data, _, *progress, last = learned.lines(0)
    assert devices.startswith("2 rank(s) on CPU")
    assert data.endswith(f"4 classes; samples: 641 in {digits}/train, 101 in {digits}/val")
    epoch = ["epoch #  step #/#  train_loss #"] * 2
    epoch += ["epoch #  lr #  train_loss #  images_per_second #"]
    epoch[-1] += "  val_loss #  val_accuracy #  val_top# #  val_samples #"
    assert [re.sub(r"\d[\d.e-]*", "#", line) for line in progress] == epoch * EPOCHS
    assert last == "All ranks ended with the same weights."
    assert learned.lines(1) == [] and "Warning" not in learned.output


def assert_resume_is_exact(script, unbroken, ranks):
    flags = [*unbroken.flags, "--resume", "--workers", 0]
    run = train(script.path, unbroken.earlier, *flags, ranks=ranks).ok()
    assert len(run.metrics) == 2 and run.metrics[0] == unbroken.metrics[-2]
    assert timeless(run.metrics[1]) == timeless(unbroken.metrics[-1])
    assert differing(weights(script, run.folder), weights(script, unbroken.folder)) == []


@pytest.mark.full
def test_a_resumed_run_equals_an_unbroken_one_to_the_bit(script, learned):
    assert_resume_is_exact(script, learned, ranks=2)


@pytest.mark.full
def test_so_it_does_on_three_ranks_that_accumulate(script, digits, tmp_path, monkeypatch):
    """With more than two ranks, the order of a sum decides its rounding.

    Shared memory always adds in one order, so this takes the way that several hosts would.
    """
    monkeypatch.setenv("HOROVOD_SHARED_MEMORY", "0")
    flags = [*photos.small(script, digits), "--batch-size", 16, "--batches-per-allreduce", 2]
    assert_resume_is_exact(script, train_and_keep(script, tmp_path, flags, 2, ranks=3), ranks=3)


@pytest.mark.ci_only_with("module_imagenet")
def test_the_best_model_scores_what_was_reported(script, learned, digits, tmp_path):
    """Without the training folder, and on three ranks, which get 60, 41 and no images."""
    flags = [*photos.small(script), "--val-dir", digits / "val", "--val-batch-size", 60]
    flags += ["--evaluate", "--weights", *learned.folder.glob("checkpoint-best.*")]
    run = hvdbook("run", script.path, "-np", 3, "--no-cuda", *flags, cwd=tmp_path).ok()
    (run.folder,) = (tmp_path / "runs").iterdir()  # each rank has another default: one may write
    (line,) = run.metrics
    best = max(learned.metrics, key=lambda metrics: metrics["val_accuracy"])
    reported = {key: value for key, value in best.items() if key.startswith("val_")}
    assert line == pytest.approx(reported, rel=1e-5)
    assert not list(run.folder.glob("checkpoint.*"))


@pytest.mark.ci_only_with("gluon_imagenet")
def test_fine_tuning_on_noise_with_weight_decay_alone(script, learned, tmp_path):
    """The rate is too small for gradients to count, and the decay so large that it does."""
    flags = [*photos.small(script), "--synthetic", "--weights", checkpoint(learned.folder)]
    flags += ["--lr", 1e-12, "--wd", 2.5e9, "--batches-per-allreduce", 2, "--warmup-epochs", 0]
    flags += ["--epochs", 2, "--steps-per-epoch", 2, "--lr-mode", "poly", "--batch-size", 4]
    run = train(script.path, tmp_path, *flags).ok()
    assert "a new head for 1000 classes" in run.output
    assert [(line["step"], line["val_samples"]) for line in run.metrics] == [(2, 101), (4, 101)]
    assert all(6 < line["train_loss"] < 9 for line in run.metrics), "near ln(1000), in each epoch"

    factor, velocity = 1, 0
    for step in range(4):
        rate = 1e-12 * 2 * 2 * (1 - step / 4) ** 2
        velocity = 0.9 * velocity + 2.5e9 * factor  # in all APIs, with momentum correction
        factor -= rate * velocity
    before, after = weights(script, learned.folder), weights(script, run.folder)
    body = [name for name in before if before[name].shape == after[name].shape]
    assert 1 <= len(before) - len(body) <= 2 and len(body) > 100
    for name in body:
        if not is_statistic(name):
            expected = before[name] * (factor if before[name].ndim > 1 else 1)
            np.testing.assert_allclose(after[name], expected, rtol=1e-5, atol=1e-7, err_msg=name)
