"""Collectives take the types that Horovod's kernels lack."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.engine.ranks.objects import *  # noqa: F403

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()


@pytest.fixture
def horovod():
    return hvd


def values_of(rank, dtype):
    numbers = np.random.default_rng(rank).integers(5, size=(SIZE, 3))
    return tf.cast(numbers + 1j * numbers[::-1] if dtype.is_complex else numbers, dtype)


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.complex64, tf.bool, tf.uint32], ids=repr)
def test_every_collective(dtype):
    everyones = [values_of(rank, dtype).numpy() for rank in range(SIZE)]
    mine, gathered = values_of(RANK, dtype), np.concatenate(everyones)
    summed = np.sum(everyones, axis=0).astype(gathered.dtype)
    pairs = [
        (hvd.allreduce(mine, op=hvd.Sum), summed),
        (hvd.grouped_allreduce([mine, mine], op=hvd.Sum)[1], summed),
        (hvd.reducescatter(mine, op=hvd.Sum), summed[RANK : RANK + 1]),
        (hvd.allgather(mine), gathered),
        (hvd.broadcast(mine, 1), everyones[1]),
        (hvd.alltoall(mine), gathered[RANK::SIZE]),
    ]
    for got, expected in pairs:
        assert got.dtype == dtype and got.numpy().tolist() == expected.tolist()


def test_fp16_compression_does_not_overflow():
    mean = hvd.allreduce(tf.constant(60_000.0), compression=hvd.Compression.fp16)
    assert mean.numpy() == pytest.approx(60_000, rel=2e-3)


def test_a_group_of_dense_and_sparse_tensors():
    sparse = tf.IndexedSlices(tf.ones((1, 1)), tf.constant([RANK]), tf.constant([SIZE, 1]))
    _, mean = hvd.grouped_allreduce([tf.ones(5), sparse])
    np.testing.assert_allclose(tf.convert_to_tensor(mean), np.full((SIZE, 1), 1 / SIZE))
