"""Horovod's collectives for PyTorch.

A collective waits for its result, and autograd can go through it. One whose name has `_async`
returns a handle for synchronize(), and one whose name ends in `_` writes into its tensor.
Neither of those has a gradient. A `grouped_` one takes a list of tensors, and sends them together.

They share these arguments:
    name: pairs the call with those of the other ranks. Without one, calls are paired by order.
    op: hvd.Average, which is the default, hvd.Sum, hvd.Min, hvd.Max, hvd.Product or hvd.Adasum.
    average: the old way to choose between hvd.Average and hvd.Sum.
    prescale_factor, postscale_factor: multiply each rank's tensor, and the result.
    compression: hvd.Compression.fp16 sends floating-point tensors as float16.
    process_set: the ranks that take part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from horovod.common import process_sets
from horovod.common.exceptions import HorovodInternalError  # noqa: F401
from horovod.common.process_sets import (  # noqa: F401
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from horovod.common.util import get_average_backwards_compatibility_fun
from horovod.torch import _autograd, _collectives, _library
from horovod.torch._library import basics as _basics
from horovod.torch._library import mpi_lib
from horovod.torch._wire import Reduction
from horovod.torch.compression import Compression
from torch import Tensor

Average, Sum, Adasum = _basics.Average, _basics.Sum, _basics.Adasum
Min, Max, Product = _basics.Min, _basics.Max, _basics.Product

is_initialized, is_homogeneous = _basics.is_initialized, _basics.is_homogeneous
size, local_size, cross_size = _basics.size, _basics.local_size, _basics.cross_size
rank, local_rank, cross_rank = _basics.rank, _basics.local_rank, _basics.cross_rank
start_timeline, stop_timeline = _basics.start_timeline, _basics.stop_timeline
mpi_built, mpi_enabled = _basics.mpi_built, _basics.mpi_enabled
mpi_threads_supported = _basics.mpi_threads_supported
gloo_built, gloo_enabled = _basics.gloo_built, _basics.gloo_enabled
nccl_built, ddl_built, ccl_built = _basics.nccl_built, _basics.ddl_built, _basics.ccl_built
cuda_built, rocm_built = _basics.cuda_built, _basics.rocm_built

_chosen_op = get_average_backwards_compatibility_fun(_basics)
process_sets._setup(_basics)


def init(*args: Any, **kwargs: Any) -> None:
    """Connects this rank to the others. It may be given `comm` and `process_sets`."""
    if not is_initialized():
        _library.results.clear()
    _library.start_a_generation()
    _basics.init(*args, **kwargs)
    process_sets._setup(_basics)


def shutdown() -> None:
    """Disconnects this rank. Collectives that are still under way fail."""
    mpi_lib.horovod_torch_reset()
    _basics.shutdown()


def poll(handle: int) -> bool:
    """Whether synchronize(handle) would return at once."""
    return bool(mpi_lib.horovod_torch_poll(handle))


def synchronize(handle: int) -> Any:
    """Waits for a collective that was started with `_async`, and returns its result."""
    return _library.finish(handle)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once all ranks have called it."""
    arguments = (process_set.process_set_id,)
    synchronize(_library.start(mpi_lib.horovod_torch_barrier, arguments, lambda: None))


def join(device: int = -1) -> int:
    """Tells that this rank has no more data, and returns the rank that was the last to join.

    Until then, this rank adds nothing to the others' allreduces. It does so on the GPU with the
    number `device`, or with -1 on the CPU.
    """
    if not _library.is_built_for_gpus():  # then the others' tensors go through the CPU
        device = -1
    last = torch.tensor(-1, dtype=torch.int32, device="cpu")
    handle = _library.start(mpi_lib.horovod_torch_join, (last, device), last.item)
    _library.start_a_generation()
    return synchronize(handle)


def _compressed(
    reduce: Callable, tensors: Any, name: str | None, reduction: Reduction, compression: Any
) -> list[Tensor]:
    smaller, contexts = zip(*map(compression.compress, _collectives.listed(tensors)))
    results = reduce(smaller[0] if torch.is_tensor(tensors) else smaller, name, reduction)
    return list(map(compression.decompress, results, contexts))


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Combines the ranks' tensors, element by element. They must have the same shape and type."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return _compressed(_autograd.allreduce, tensor, name, reduction, compression)[0]


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts allreduce(), and returns a handle."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return _collectives.allreduce(tensor, name, reduction)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts allreduce_(), and returns a handle."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return _collectives.allreduce(tensor, name, reduction, in_place=True)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """As allreduce(), in place."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return synchronize(_collectives.allreduce(tensor, name, reduction, in_place=True))


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Combines each tensor of the list with those of the other ranks."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return _compressed(_autograd.allreduce, list(tensors), name, reduction, compression)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts grouped_allreduce(), and returns a handle."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return _collectives.allreduce(list(tensors), name, reduction)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts grouped_allreduce_(), and returns a handle."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return _collectives.allreduce(list(tensors), name, reduction, in_place=True)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Sequence[Tensor]:
    """As grouped_allreduce(), in place."""
    reduction = Reduction(_chosen_op(op, average), prescale_factor, postscale_factor, process_set)
    return synchronize(_collectives.allreduce(list(tensors), name, reduction, in_place=True))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the sum or the average of sparse tensors. Returns a function that waits for it."""
    return _collectives.sparse_allreduce(tensor, name, op, process_set)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors, which may have different numbers of rows.

    The gradient is the average of the ranks' gradients for this rank's rows.
    """
    return _autograd.allgather(tensor, name, process_set)[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts allgather(), and returns a handle."""
    return _collectives.allgather(tensor, name, process_set)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Sequence[Tensor]:
    """Concatenates each tensor of the list with those of the other ranks."""
    return _autograd.allgather(list(tensors), name, process_set)


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts grouped_allgather(), and returns a handle."""
    return _collectives.allgather(list(tensors), name, process_set)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor. The root's gradient is the average of the ranks' gradients."""
    return _autograd.broadcast(tensor, root_rank, name, process_set)[0]


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts broadcast(), and returns a handle."""
    return _collectives.broadcast(tensor, root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts broadcast_(), and returns a handle."""
    return _collectives.broadcast(tensor, root_rank, name, process_set, in_place=True)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """As broadcast(), in place."""
    return synchronize(broadcast_async_(tensor, root_rank, name, process_set))


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends splits[r] rows to each rank r, or equal shares, and returns the rows that it receives.

    With `splits`, it also returns how many rows came from each rank.
    """
    rows, received_splits = _autograd.alltoall(tensor, splits, name, process_set)
    return rows if splits is None else (rows, received_splits)


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts alltoall(), and returns a handle. Its result always includes the numbers of rows."""
    return _collectives.alltoall(tensor, splits, name, process_set)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Sums or averages the ranks' tensors, and gives each rank its share of the rows.

    Rows that are left over go to the first ranks, one to each.
    """
    reduction = Reduction(op, prescale_factor, postscale_factor, process_set)
    return _compressed(_autograd.reducescatter, tensor, name, reduction, compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts reducescatter(), and returns a handle."""
    reduction = Reduction(op, prescale_factor, postscale_factor, process_set)
    return _collectives.reducescatter(tensor, name, reduction)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Does a reducescatter() of each tensor of the list."""
    reduction = Reduction(op, prescale_factor, postscale_factor, process_set)
    return _compressed(_autograd.reducescatter, list(tensors), name, reduction, compression)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts grouped_reducescatter(), and returns a handle."""
    reduction = Reduction(op, prescale_factor, postscale_factor, process_set)
    return _collectives.reducescatter(list(tensors), name, reduction)
