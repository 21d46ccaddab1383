"""The collectives of mpi_ops, for any array and with gradients. They keep its docstrings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import mxnet as mx
import numpy as np
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet import _autograd, _names, _wire, mpi_ops
from horovod.mxnet._gradients import Gradient
from horovod.mxnet._wire import Reduction
from horovod.mxnet.mpi_ops import Average, Sum
from mxnet.ndarray import NDArray

Send = Callable[[list[NDArray], str], list[NDArray]]
Differentiate = Callable[[Gradient, NDArray], Callable[[NDArray], NDArray]]


def check_member(process_set: ProcessSet) -> None:
    """The library checks this too, but MXNet would show the error only when a result is read."""
    rank = mpi_ops.rank()
    if process_set.process_set_id is None:
        raise ValueError("Pass the process set to hvd.init() or hvd.add_process_set() first.")
    if not process_set.included():
        raise ValueError(f"Rank {rank} is not in {process_set}. Test its included() first.")


def as_dense(tensor: NDArray) -> NDArray:
    if not isinstance(tensor, NDArray):
        raise TypeError(f"Horovod needs an array of MXNet, and got {type(tensor).__name__}.")
    if np.dtype(tensor.dtype).kind not in "biuf":
        raise TypeError(f"Horovod cannot send {tensor.dtype}. Convert it to float32 first.")
    array = tensor.as_nd_ndarray()
    return array if array.stype == "default" else array.tostype("default")


def of_the_same_kind(array: NDArray, tensor: NDArray) -> NDArray:
    if isinstance(tensor, mx.np.ndarray):
        return array.as_np_ndarray()
    return array if tensor.stype == "default" else array.tostype(tensor.stype)


def send_in_turn(
    kind: str, arrays: list[NDArray], name: str, process_set: ProcessSet, send: Send
) -> list[NDArray]:
    _names.wait_for(kind, name, process_set)
    results = send(arrays, name)
    # One element of each is enough to wait for, and does not keep a large result alive.
    samples = [each.reshape(-1)[:1].astype("float32") for each in results if each.size]
    if samples:
        _names.note(kind, name, process_set, mx.nd.concat(*samples, dim=0))
    return results


def run(
    kind: str,
    tensors: Sequence[NDArray],
    name: str | None,
    process_set: ProcessSet,
    send: Send,
    differentiate: Differentiate,
) -> list[NDArray]:
    check_member(process_set)
    arrays = [as_dense(tensor) for tensor in tensors]
    if not arrays:
        return []
    with mx.autograd.pause():
        if isinstance(name, str):
            results = send_in_turn(kind, arrays, name, process_set, send)
        else:
            results = send(arrays, _names.numbered("noname", process_set))
    for position, array in enumerate(arrays):
        if _autograd.is_recorded(array):
            gradient = Gradient(f"{kind}.{name or 'noname'}", process_set)
            with mx.autograd.pause():
                backward = differentiate(gradient, array)
            results[position] = _autograd.record(array, results[position], backward)
    return [of_the_same_kind(result, tensor) for result, tensor in zip(results, tensors)]


def overwrite(tensors: Sequence[NDArray], collective: Callable[[], list[NDArray]]) -> None:
    if mx.autograd.is_recording() and any(map(_autograd.needs_a_gradient, tensors)):
        raise ValueError(
            "MXNet cannot differentiate a collective that works in place. Use the one without "
            "the underscore, or call this one outside autograd.record()."
        )
    with mx.autograd.pause():
        for tensor, result in zip(tensors, collective()):
            if all(tensor.shape):  # MXNet cannot copy an empty array
                result.copyto(tensor)


def sender_of_reductions(
    collective: Callable, reduction: Reduction, priority: int, process_set: ProcessSet
) -> Send:
    def send_group(arrays: list[NDArray], name: str, op: int, pre: float, post: float) -> Any:
        options = {"prescale_factor": pre, "postscale_factor": post, "process_set": process_set}
        return collective(arrays, name=name, op=op, priority=priority, **options)

    def send(arrays: list[NDArray], name: str) -> list[NDArray]:
        _wire.check(reduction, arrays)
        return _wire.reduce(send_group, arrays, name, reduction, process_set.size())

    return send


@wraps(mpi_ops.grouped_allreduce)
def grouped_allreduce(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    chosen_op = mpi_ops.handle_average_backwards_compatibility(op, average)
    reduction = Reduction(chosen_op, prescale_factor, postscale_factor)

    def differentiate(gradient: Gradient, array: NDArray) -> Callable:
        if reduction.op in (Average, Sum):
            return partial(gradient.of_allreduce, reduction)
        return partial(gradient.of_nonlinear_allreduce, reduction, array.copy())

    send = sender_of_reductions(mpi_ops.grouped_allreduce_, reduction, priority, process_set)
    return run("allreduce", tensors, name, process_set, send, differentiate)


@wraps(mpi_ops.grouped_allreduce_)
def grouped_allreduce_(tensors: Sequence[NDArray], *args: Any, **kwargs: Any) -> Sequence[NDArray]:
    overwrite(tensors, lambda: grouped_allreduce(tensors, *args, **kwargs))
    return tensors


@wraps(mpi_ops.allreduce)
def allreduce(tensor: NDArray, *args: Any, **kwargs: Any) -> NDArray:
    return grouped_allreduce([tensor], *args, **kwargs)[0]


@wraps(mpi_ops.allreduce_)
def allreduce_(tensor: NDArray, *args: Any, **kwargs: Any) -> NDArray:
    return grouped_allreduce_([tensor], *args, **kwargs)[0]


@wraps(mpi_ops.grouped_reducescatter)
def grouped_reducescatter(
    tensors: Sequence[NDArray],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    if op not in (Average, Sum):
        raise ValueError("reducescatter takes op=hvd.Average or op=hvd.Sum.")
    if any(tensor.shape == () for tensor in tensors):
        raise ValueError("reducescatter shares out rows, and a scalar has none.")
    reduction = Reduction(op, prescale_factor, postscale_factor)

    def differentiate(gradient: Gradient, _array: NDArray) -> Callable:
        return partial(gradient.of_reducescatter, reduction)

    send = sender_of_reductions(mpi_ops.grouped_reducescatter, reduction, priority, process_set)
    return run("reducescatter", tensors, name, process_set, send, differentiate)


@wraps(mpi_ops.reducescatter)
def reducescatter(tensor: NDArray, *args: Any, **kwargs: Any) -> NDArray:
    return grouped_reducescatter([tensor], *args, **kwargs)[0]


@wraps(mpi_ops.grouped_allgather)
def grouped_allgather(
    tensors: Sequence[NDArray],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray]:
    def send(arrays: list[NDArray], name: str) -> list[NDArray]:
        sent = [_wire.packed(array) for array in arrays]
        results = mpi_ops.grouped_allgather(sent, name, priority, process_set)
        return [_wire.unpacked(result, array.dtype) for result, array in zip(results, arrays)]

    def differentiate(gradient: Gradient, array: NDArray) -> Callable:
        return partial(gradient.of_allgather, len(array))

    return run("allgather", tensors, name, process_set, send, differentiate)


@wraps(mpi_ops.allgather)
def allgather(tensor: NDArray, *args: Any, **kwargs: Any) -> NDArray:
    return grouped_allgather([tensor], *args, **kwargs)[0]


@wraps(mpi_ops.broadcast)
def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    def send(arrays: list[NDArray], name: str) -> list[NDArray]:
        if root_rank not in process_set.ranks:
            raise ValueError(f"root_rank is {root_rank}, and must be in {process_set.ranks}.")
        result = mpi_ops.broadcast_(_wire.packed(arrays[0]), root_rank, name, priority, process_set)
        return [_wire.unpacked(result, tensor.dtype)]

    def differentiate(gradient: Gradient, _array: NDArray) -> Callable:
        return partial(gradient.of_broadcast, root_rank)

    return run("broadcast", [tensor], name, process_set, send, differentiate)[0]


@wraps(mpi_ops.broadcast_)
def broadcast_(tensor: NDArray, *args: Any, **kwargs: Any) -> NDArray:
    overwrite([tensor], lambda: [broadcast(tensor, *args, **kwargs)])
    return tensor


def equal_splits(rows: int, size: int) -> list[int]:
    """The gradient needs the received splits, which mpi_ops returns only if it is given splits."""
    if rows % size:
        raise mx.MXNetError(f"{size} ranks cannot share {rows} rows equally. Pass splits.")
    return [rows // size] * size


@wraps(mpi_ops.alltoall)
def alltoall(
    tensor: NDArray,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray | tuple[NDArray, NDArray]:
    received: NDArray = None

    def send(arrays: list[NDArray], name: str) -> list[NDArray]:
        nonlocal received
        counts = equal_splits(len(tensor), process_set.size()) if splits is None else splits
        sent = _wire.packed(arrays[0])
        result, received = mpi_ops.alltoall(sent, counts, name, priority, process_set)
        return [_wire.unpacked(result, tensor.dtype)]

    def differentiate(gradient: Gradient, array: NDArray) -> Callable:
        return partial(gradient.of_alltoall, len(array), received.asnumpy().tolist())

    (result,) = run("alltoall", [tensor], name, process_set, send, differentiate)
    return result if splits is None else (result, received)
