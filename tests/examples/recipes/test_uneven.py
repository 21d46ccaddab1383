"""The three recipes for files of unequal length."""

import itertools
import re

import numpy as np
import pytest

from tests.support import mlp
from tests.support.jobs import train
from tests.support.recipes import (
    CLOSE,
    assert_identical,
    assert_metrics,
    global_batches,
    metrics,
    watch,
    without,
)

RECIPE = "pytorch_uneven"
# Rank 1 has the most steps, and rank 2 the most samples. Then rank 0 has no sample, and 2 no file.
SIZES = ["130,101,390,0,101,10,50,101", "0,333"]
each = pytest.mark.parametrize("recipe", [RECIPE, "keras_uneven", "gluon_uneven"], indirect=True)
each_size = pytest.mark.parametrize("sizes", SIZES)


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return watch("uneven", recipe, tmp_path_factory.mktemp("uneven"), *SIZES, ranks=3)


def steps_of(ranks, epoch):
    return global_batches([samples for samples, _ in rank["batches"][epoch]] for rank in ranks)


@each
@each_size
def test_every_sample_is_used_once_an_epoch(run, sizes):
    epochs = [list(itertools.chain(*steps_of(run.notes[sizes], epoch))) for epoch in range(3)]
    count = sum(map(int, sizes.split(",")))
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert [line["samples"] for line in metrics(run.folder / sizes)] == [count] * 3


@each
def test_a_file_is_read_by_one_rank_when_its_turn_comes(run):
    ends = np.cumsum(list(map(int, SIZES[0].split(","))))
    for number, rank in enumerate(run.notes[SIZES[0]]):
        assert set(rank["opened"]) == {f"part-{n}.npz" for n in range(number, 8, 3)}
        for samples, last_opened in itertools.chain(*rank["batches"]):
            assert last_opened == f"part-{np.searchsorted(ends, samples[0], 'right')}.npz"


@each
@each_size
def test_weights_and_momentum_are_equal_after_each_epoch(run, sizes):
    for epoch in (1, 2, 3):
        states = [rank["states"][epoch] for rank in run.notes[sizes]]
        assert len(states) == 3 and len(states[0]) == 8
        assert_identical(states)


@each
@each_size
def test_it_trains_as_one_process_would(run, sizes):
    ranks = run.notes[sizes]
    network = mlp.Network(ranks[0]["states"][0][:4])
    for epoch, line in enumerate(metrics(run.folder / sizes)):
        for samples in steps_of(ranks, epoch):
            network.step(network.gradients(samples, divisor=300), lr=0.06)
        assert network.distance(ranks[0]["states"][epoch + 1][:4]) < CLOSE
        assert_metrics(line, network, line["samples"])
    assert epoch == 2


@pytest.mark.parametrize("recipe", [RECIPE], indirect=True)
@pytest.mark.full
def test_without_the_join_the_job_ends_and_names_the_missing_rank(recipe, tmp_path):
    cut = without(recipe, tmp_path, "hvd.join")
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 4}
    run = train(cut.path, tmp_path / "run", "--file-sizes", 64, 128, env=env, timeout=120)
    run.fails_with("Look for another rank's message")
    # Rank 0 has gone on, and is missed in the step. Rank 1 is in turn missed where rank 0 waits.
    assert re.search(r":0!?: \[allreduce.gradients", run.output), run.output
    assert re.search(r":1!: \[allgather.counts", run.output), run.output


@pytest.mark.full
@pytest.mark.parametrize("recipe", [RECIPE], indirect=True)
def test_the_patch_keeps_a_join_within_its_memory(recipe, tmp_path):
    """glibc's checking allocator notices one byte too many. The recipe's own guard is cut out."""
    cut = without(recipe, tmp_path, "main: hvd.allreduce")
    env = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": 3}
    run = train(cut.path, tmp_path / "run", "--file-sizes", 0, 64, "--epochs", 1, env=env).ok()
    assert "cannot be preloaded" not in run.output and run.metrics[0]["samples"] == 64
