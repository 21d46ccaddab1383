import random
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture
def as_rank(example, monkeypatch):
    """The script, with the two numbers that its arithmetic takes from the job."""

    def place(rank, size):
        monkeypatch.setattr(example, "hvd", SimpleNamespace(rank=lambda: rank, size=lambda: size))
        return example

    return place


@pytest.fixture
def shard(as_rank):
    def batches(count, batch, seed, epoch, rank, size, first_step=0):
        sampler = as_rank(rank, size).ShardSampler(count, batch, seed)
        sampler.set_epoch(epoch, first_step)
        return np.array(list(sampler))

    return batches


def test_ranks_slice_the_global_batches_of_one_process(shard):
    rng = random.Random(0)
    for _ in range(200):
        size, batch, seed, epoch = (rng.randint(1, top) for top in (9, 20, 99, 99))
        count = rng.randint(size * batch, 1000)
        shards = [shard(count, batch, seed, epoch, rank, size) for rank in range(size)]
        assert {each.shape for each in shards} == {(count // (size * batch), batch)}
        together = np.hstack(shards)
        assert np.array_equal(together, shard(count, size * batch, seed, epoch, 0, 1))
        assert len(set(together.flat) & set(range(count))) == together.size
        first = rng.randrange(len(together))
        assert np.array_equal(shard(count, batch, seed, epoch, 0, size, first), shards[0][first:])


def test_validation_takes_each_sample_once(as_rank):
    rng = random.Random(0)
    for _ in range(100):
        size, batch, count = (rng.randint(1, top) for top in (9, 20, 200))
        shards = [as_rank(rank, size).val_shard(count, batch) for rank in range(size)]
        taken = [index for batches in shards for indices in batches for index in indices]
        assert sorted(taken) == list(range(count))


def test_the_order_depends_on_seed_and_epoch(shard):
    orders = {shard(50, 50, s, e, 0, 1).tobytes() for s in range(5) for e in range(5)}
    assert len(orders) == 25


def test_the_order_is_the_same_under_every_numpy(shard):
    assert shard(8, 4, 42, 1, 0, 1).tolist() == [[0, 4, 6, 1], [2, 7, 3, 5]]


def test_a_global_batch_larger_than_the_data_is_refused(shard):
    assert shard(12, 4, 0, 0, 0, 3).shape == (1, 4)
    with pytest.raises(SystemExit, match=r"11 samples. Lower --batch-size"):
        shard(11, 4, 0, 0, 0, 3)


def test_warm_up_by_hand(as_rank):
    factor = as_rank(0, 5).lr_factor
    factors = [factor(epoch, Namespace(warmup_epochs=2)) for epoch in (0, 0.25, 1, 1.75, 2, 50)]
    assert factors == pytest.approx([0.2, 0.3, 0.6, 0.9, 1, 1])
    assert factor(0, Namespace(warmup_epochs=0)) == 1


def test_warm_up_rises_in_equal_steps_to_the_peak_and_stays(as_rank):
    rng = random.Random(0)
    for _ in range(100):
        size, epochs, steps = (rng.randint(1, top) for top in (64, 5, 30))
        times = np.arange((epochs + 2) * steps) / steps
        args = Namespace(warmup_epochs=epochs)
        factors = [as_rank(0, size).lr_factor(time, args) for time in times]
        rise = np.linspace(1 / size, 1, epochs * steps + 1)
        assert factors[: len(rise)] == pytest.approx(rise)
        assert set(factors[len(rise) - 1 :]) == {1}
