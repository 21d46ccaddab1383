"""Sends Python objects between ranks."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from horovod.common import _objects
from horovod.mxnet import mpi_ops


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Returns the root's object on every rank. It may be of any size.

    Arguments:
        obj: on the root, anything that can be pickled. The other ranks' is ignored.
        root_rank: the rank whose object all get.
        name: a name for the collective.
    """

    def broadcast(chunk: np.ndarray, its_name: str) -> np.ndarray:
        return mpi_ops.broadcast_(mx.nd.array(chunk, dtype="uint8"), root_rank, its_name).asnumpy()

    return _objects.broadcast(obj, mpi_ops.rank() == root_rank, broadcast, name)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns the objects of all ranks, in their order. See broadcast_object for the arguments."""

    def allgather(chunk: np.ndarray, its_name: str) -> np.ndarray:
        return mpi_ops.allgather(mx.nd.array(chunk, dtype="uint8"), its_name).asnumpy()

    return _objects.allgather(obj, allgather, name)
