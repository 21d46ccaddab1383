"""Batches of 200 a worker, and a commit every three steps."""

import itertools

import numpy as np
import pytest

from benchmarks.edits import Copy
from tests.support import mlp
from tests.support.elastic import committed_steps, follow, of_kind
from tests.support.recipes import CLOSE, assert_identical, assert_metrics, edited, metrics

RECIPE = "keras_elastic"
FLAGS = "--epochs", 2, "--batch-size", 200, "--commit-interval", 3
# With two workers, rank 0 dies in the fifth step. A little later a worker is added.
PLAN = {"0:1600:2": 0, "0:2400:1": "127.0.0.01"}


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return follow("keras_elastic", recipe, tmp_path_factory.mktemp("elastic"), PLAN, *FLAGS)


def samples_of(run, epoch):
    return sorted(s for at, _, step in committed_steps(run) if at[0] == epoch for s in step)


def test_each_change_of_workers_goes_on_from_the_last_commit(run):
    begins = [(e["at"], e["size"]) for e in of_kind(run, "begin") if e["rank"] == 0]
    assert begins == [((0, 0), 2), ((0, 1200), 1), ((0, 3000), 2)]
    joined = [event for event in of_kind(run, "begin") if event["at"] == (0, 3000)]
    assert np.any(joined[0]["momentum"][0])
    assert_identical(event["weights"] + event["momentum"] for event in joined)


def test_no_committed_sample_is_lost_or_repeated(run):
    assert samples_of(run, 0) == samples_of(run, 1) == list(range(6001))


def assert_matches_a_single_process(run):
    network = mlp.Network(of_kind(run, "begin")[0]["weights"])
    epochs = itertools.groupby(committed_steps(run), lambda step: step[0][0])
    for line, (_, steps) in zip(metrics(run.folder / "run"), epochs, strict=True):
        for _, size, samples in steps:
            network.step(network.gradients(samples, divisor=200 * size), lr=0.02 * size)
        assert_metrics(line, network, 6001)
    assert network.distance(of_kind(run, "end")[-1]["weights"]) < CLOSE


def test_the_whole_job_matches_a_single_process(run):
    assert_matches_a_single_process(run)


@pytest.mark.full
def test_a_third_worker_rescales_the_momentum_as_the_others_do(recipe, tmp_path):
    """Its own learning rate differs from theirs until it has synced."""
    run = follow("keras_elastic", recipe, tmp_path, {"0:1600:2": "127.0.0.01"}, *FLAGS)
    assert len(of_kind(run, "end")) == 3
    assert_identical(event["weights"] for event in of_kind(run, "end"))
    assert_matches_a_single_process(run)


@pytest.mark.full
def test_an_epoch_that_starts_over_loses_samples(recipe, tmp_path):
    """Horovod's UpdateBatchStateCallback is written to do this: it only shortens the epoch."""
    copy = Copy(recipe.path).replace("order[done:]", "rest = order[: len(order) - done]")
    run = follow("keras_elastic", edited(recipe, tmp_path, copy), tmp_path, PLAN, *FLAGS)
    assert len(samples_of(run, 0)) == 6001 and len(set(samples_of(run, 0))) == 3001
