import random

import numpy as np
import pytest


def test_ranks_slice_the_global_batches_of_one_process(example):
    rng = random.Random(0)
    for _ in range(200):
        size, batch, seed, epoch = (rng.randint(1, top) for top in (9, 20, 99, 99))
        count = rng.randint(size * batch, 1000)
        shards = [example.shard(count, batch, seed, epoch, rank, size) for rank in range(size)]
        assert {shard.shape for shard in shards} == {(count // (size * batch), batch)}
        together = np.hstack(shards)
        assert np.array_equal(together, example.shard(count, size * batch, seed, epoch, 0, 1))
        assert len(set(together.flat) & set(range(count))) == together.size


def test_the_order_depends_on_seed_and_epoch(example):
    orders = {example.shard(50, 50, s, e, 0, 1).tobytes() for s in range(5) for e in range(5)}
    assert len(orders) == 25


def test_the_order_is_the_same_under_every_numpy(example):
    assert example.shard(8, 4, 42, 1, 0, 1).tolist() == [[0, 4, 6, 1], [2, 7, 3, 5]]


def test_a_global_batch_larger_than_the_data_is_refused(example):
    assert example.shard(12, 4, 0, 0, 0, 3).shape == (1, 4)
    with pytest.raises(SystemExit, match=r"3 x 4 .* 11 samples. Lower --batch-size"):
        example.shard(11, 4, 0, 0, 0, 3)


def test_warm_up_by_hand(example):
    rates = [example.learning_rate(0.1, 0.5, 2, epoch) for epoch in (0, 0.25, 1, 1.75, 2, 50)]
    assert rates == pytest.approx([0.1, 0.15, 0.3, 0.45, 0.5, 0.5])
    assert example.learning_rate(0.1, 0.5, 0, 0) == 0.5


def test_warm_up_rises_in_equal_steps_to_the_peak_and_stays(example):
    rng = random.Random(0)
    for _ in range(100):
        start, size, epochs, steps = rng.random(), *(rng.randint(1, top) for top in (64, 5, 30))
        times = np.arange((epochs + 2) * steps) / steps
        rates = [example.learning_rate(start, start * size, epochs, time) for time in times]
        rise = np.linspace(start, start * size, epochs * steps + 1)
        assert rates[: len(rise)] == pytest.approx(rise)
        assert set(rates[len(rise) - 1 :]) == {start * size}
