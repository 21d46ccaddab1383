"""Sends variables and Python objects between ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from horovod.common import _objects
from horovod.tensorflow import mpi_ops
from horovod.tensorflow._wire import as_tf

EVERYONE = mpi_ops.global_process_set


@tf.autograph.experimental.do_not_convert
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: Any = EVERYONE, inplace: bool = False
) -> Any:
    """Gives every rank the root's values. In a graph, it returns the operation that does so.

    Arguments:
        variables: of TensorFlow, or of Keras 2 or 3, in the same order on all ranks.
        root_rank: the rank whose values all get.
        process_set: the ranks that take part.
        inplace: write straight into the variables.
    """
    variables = [as_tf(variable) for variable in variables]
    done = []
    if inplace:
        by_device = defaultdict(list)
        for variable in variables:
            by_device[variable.device].append(variable)
        for together in by_device.values():
            done.append(mpi_ops.broadcast_(together, root_rank, process_set=process_set))
    else:
        for index, variable in enumerate(variables):
            name = f"HorovodBroadcast_{index}"  # as the variables' names may differ between ranks
            if tf.executing_eagerly() and not has_a_fixed_size(variable):
                value = broadcast_object(variable.numpy(), root_rank, process_set=process_set)
            else:
                value = mpi_ops.broadcast(variable, root_rank, name, process_set=process_set)
            done.append(variable.assign(value))
    return None if tf.executing_eagerly() else tf.group(done)


def has_a_fixed_size(variable: Any) -> bool:
    return variable.shape.is_fully_defined() and variable.dtype != tf.string


def on_bytes(collective: Callable[[Any, str], Any], session: Any) -> _objects.Collective:
    """For a session, each name's operation is built once, so that all ranks' graphs stay alike."""
    built: dict[str, tuple[Any, Any]] = {}

    def run(chunk: np.ndarray, name: str) -> np.ndarray:
        if tf.executing_eagerly():
            return collective(chunk, name).numpy()
        if name not in built:
            place = tf.compat.v1.placeholder(tf.uint8, [None])
            built[name] = place, collective(place, name)
        place, result = built[name]
        return (session or tf.compat.v1.get_default_session()).run(result, {place: chunk})

    return run


def broadcast_object_fn(
    root_rank: int = 0, session: Any = None, name: str | None = None, process_set: Any = EVERYONE
) -> Callable[[Any], Any]:
    """As broadcast_object, but returns a function of the object, which can be called often."""

    def broadcast(chunk: Any, its_name: str) -> Any:
        return mpi_ops.broadcast(chunk, root_rank, its_name, process_set=process_set)

    collective = on_bytes(broadcast, session)
    return lambda obj: _objects.broadcast(obj, mpi_ops.rank() == root_rank, collective, name)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: Any = EVERYONE,
) -> Any:
    """Returns the root's object on every rank. It may be of any size.

    Arguments:
        obj: on the root, anything that can be pickled. The other ranks' is ignored.
        root_rank: the rank whose object all get.
        session: where TensorFlow does not run eagerly.
        name: a name for the collective.
        process_set: the ranks that take part.
    """
    return broadcast_object_fn(root_rank, session, name, process_set)(obj)


def allgather_object(
    obj: Any, session: Any = None, name: str | None = None, process_set: Any = EVERYONE
) -> list[Any]:
    """Returns the objects of all ranks, in their order. See broadcast_object for the arguments."""

    def allgather(chunk: Any, its_name: str) -> Any:
        return mpi_ops.allgather(chunk, its_name, process_set=process_set)

    return _objects.allgather(obj, on_bytes(allgather, session), name)
