"""Distributed training equals training on one process, in every API."""

import itertools

import numpy as np
import pytest

from tests.conftest import set_up
from tests.support import format1, idx, reference
from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import SCRIPTS, hvdbook, train

pytestmark = pytest.mark.core


def write_checkpoint(script, folder, speed):
    set_up(script.framework)
    writer = ["python", "-m", format1.__name__, script.framework, folder, speed]
    hvdbook("exec", script.framework, "--", *writer).ok()
    return folder


@pytest.mark.parametrize("ranks", [2, 3])
def test_many_ranks_match_one(script, exact_run, ranks):
    many, one = exact_run(script, ranks, 1).metrics, exact_run(script, 1, 1).metrics
    assert_same_training(many, one)
    assert (many[0]["world_size"], one[0]["world_size"], one[0]["step"]) == (ranks, 1, 10)
    assert one[0]["val_accuracy"] > 0.3, "ten steps must have moved the weights"


@pytest.mark.cluster
@pytest.mark.ci_only_with("pytorch_mnist")
def test_two_ranks_under_mpi_match_one(script, exact_run, tmp_path):
    run = train_exactly(script.path, tmp_path, "--mpi").ok()
    assert_same_training(run.metrics, exact_run(script, 1, 1).metrics)
    assert run.metrics[0]["world_size"] == 2


@pytest.mark.skipif(len(SCRIPTS) < 2, reason="FRAMEWORKS leaves a single API")
def test_the_apis_match_each_other(tmp_path):
    runs = []
    for name, script in SCRIPTS.items():
        folder = write_checkpoint(script, tmp_path / name, speed=0.002)
        runs.append(train_exactly(script.path, folder, "--resume", epochs=2).ok().metrics)
    for ours, theirs in itertools.combinations(runs, 2):
        assert_same_training(ours, theirs, rel=1e-3)
    assert runs[0][0] == format1.METRICS
    assert runs[0][1]["val_accuracy"] > 0.3


@pytest.mark.ci_only_with("gluon_mnist")
def test_metrics_are_exact_even_when_a_rank_has_no_sample(script, tmp_path):
    """At a rate of next to nothing the weights stay as written, so NumPy knows the answer."""
    flags = ["--resume", "--epochs", 2, "--lr", 1e-12, "--batch-size", 2000, "--seed", 7]
    flags += ["--val-batch-size", 600]  # 600, 401 and none
    run = train(script.path, write_checkpoint(script, tmp_path, 0), *flags, ranks=3).ok()

    images, labels, val_images, val_labels = idx.sample().values()
    mean, deviation = images.mean(), images.std()
    weights, seen = (
        reference.random_weights(0),
        np.random.default_rng([7, 1]).permutation(6001)[:-1],
    )
    train_loss, _ = reference.score(weights, (images[seen] - mean) / deviation, labels[seen])
    val_loss, accuracy = reference.score(weights, (val_images - mean) / deviation, val_labels)
    metrics = run.metrics[-1]
    assert metrics["val_samples"] == 1001
    assert np.float32(metrics["val_accuracy"]) == np.float32(accuracy)  # Keras divides in float32
    assert metrics["val_loss"] == pytest.approx(val_loss, rel=1e-5)
    assert metrics["train_loss"] == pytest.approx(train_loss, rel=1e-5)
