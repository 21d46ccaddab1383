"""What MXNet's cases share."""

import functools

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
EVERYONE = list(range(SIZE))


@functools.cache
def all_but_the_first():
    """In this set, a rank's place is not its number."""
    return hvd.add_process_set(hvd.ProcessSet(EVERYONE[1:]))


def array(values):
    values = np.asarray(values)
    return mx.nd.array(values, dtype=values.dtype)


def assert_close(actual, expected, tolerance=1e-5):
    actual = actual.asnumpy() if isinstance(actual, mx.nd.NDArray) else actual
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
