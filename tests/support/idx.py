"""IDX files, read and written independently of the code under test."""

import gzip

import numpy as np

from tests.support.jobs import SAMPLE

NAMES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def encode(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def decode(path):
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def sample(count=None):
    """The four arrays of the shipped sample, by file name."""
    return {name: decode(SAMPLE / f"{name}.gz")[:count] for name in NAMES}
