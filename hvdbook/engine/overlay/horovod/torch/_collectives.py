"""Starts each collective, and returns its handle.

`tensors` is one tensor, or a list of them for a group. The result is then a tensor, or a tuple.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from horovod.common.process_sets import global_process_set
from horovod.common.util import num_rank_is_power_2
from horovod.torch import _library, _wire
from horovod.torch._library import basics
from horovod.torch._wire import Encoded, Reduction
from torch import Tensor


def listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def start(
    kind: str,
    tensors: Any,
    encoded: list[Encoded],
    outputs: list[Tensor],
    arguments: tuple,
    in_place: bool = False,
) -> int:
    is_group = not isinstance(tensors, Tensor)
    inputs = [sent for sent, _ in encoded]

    def result() -> Any:
        values = [decode(output) for (_, decode), output in zip(encoded, outputs)]
        if in_place:
            values = list(map(written_back, listed(tensors), values))
        return tuple(values) if is_group else values[0]

    function = _library.function_for(f"grouped_{kind}" if is_group else kind, inputs[0])
    buffers = (inputs, outputs) if is_group else (inputs[0], outputs[0])
    return _library.start(function, (*buffers, *arguments), result)


def written_back(tensor: Tensor, value: Tensor) -> Tensor:
    if value is not tensor:
        tensor.detach().copy_(value)
    return tensor


def outputs_like(encoded: list[Encoded], in_place: bool) -> list[Tensor]:
    return [sent if in_place else sent.new_empty(sent.shape) for sent, _ in encoded]


def outputs_of_unknown_shape(encoded: list[Encoded]) -> list[Tensor]:
    return [sent.new_empty(0) for sent, _ in encoded]


def to_reduce(tensors: Any, reduction: Reduction) -> list[Encoded]:
    types_differ = len({tensor.dtype for tensor in listed(tensors)}) > 1
    return [_wire.to_reduce(tensor, reduction, types_differ) for tensor in listed(tensors)]


def check_adasum(tensor: Tensor, process_set: Any) -> None:
    if process_set != global_process_set:
        raise NotImplementedError("Adasum works on all ranks, and not on a process set.")
    between_hosts = tensor.is_cuda and basics.nccl_built()  # each host first takes its own mean
    if between_hosts and not basics.is_homogeneous():
        raise NotImplementedError("On GPUs, Adasum needs the same number of ranks on each host.")
    count = basics.size() // basics.local_size() if between_hosts else basics.size()
    if not num_rank_is_power_2(count):
        members = "hosts" if between_hosts else "ranks"
        raise NotImplementedError(f"Adasum needs a power of 2 of {members}, and has {count}.")
    if tensor.is_cuda and not between_hosts:
        warnings.warn("Without NCCL, Adasum copies the tensors to the CPU.", stacklevel=4)


def allreduce(tensors: Any, name: str | None, reduction: Reduction, in_place: bool = False) -> int:
    encoded = to_reduce(tensors, reduction)
    first, _ = encoded[0]
    members = reduction.process_set
    op, divisor = reduction.op, 1
    if op == basics.Adasum:
        check_adasum(first, members)
    if basics.rocm_built():  # where the core cannot divide
        if op == basics.Average:
            op, divisor = basics.Sum, members.size()
        elif op == basics.Adasum and first.is_cuda and basics.nccl_built():
            divisor = basics.local_size()
    name = _library.name_or_next(name, members)
    factors = reduction.prescale, reduction.postscale
    arguments = divisor, name.encode(), op, *factors, members.process_set_id
    outputs = outputs_like(encoded, in_place)
    return start("allreduce", tensors, encoded, outputs, arguments, in_place)


def reducescatter(tensors: Any, name: str | None, reduction: Reduction) -> int:
    if reduction.op not in (basics.Average, basics.Sum):
        raise NotImplementedError("reducescatter takes only op=hvd.Average and op=hvd.Sum.")
    check_rows("reducescatter", tensors)
    encoded = to_reduce(tensors, reduction)
    members = reduction.process_set
    name = _library.name_or_next(name, members)
    factors = reduction.prescale, reduction.postscale
    arguments = name.encode(), reduction.op, members.process_set_id, *factors
    return start("reducescatter", tensors, encoded, outputs_of_unknown_shape(encoded), arguments)


def check_rows(kind: str, tensors: Any) -> None:
    if any(tensor.dim() == 0 for tensor in listed(tensors)):
        raise ValueError(f"{kind} works on rows, and a scalar has none. Use tensor.unsqueeze(0).")


def allgather(tensors: Any, name: str | None, process_set: Any) -> int:
    check_rows("allgather", tensors)
    encoded = list(map(_wire.to_move, listed(tensors)))
    arguments = _library.name_or_next(name, process_set).encode(), process_set.process_set_id
    return start("allgather", tensors, encoded, outputs_of_unknown_shape(encoded), arguments)


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None, process_set: Any, in_place: bool = False
) -> int:
    encoded = [_wire.to_move(tensor)]
    name = _library.name_or_next(name, process_set)
    arguments = root_rank, name.encode(), process_set.process_set_id
    return start("broadcast", tensor, encoded, outputs_like(encoded, in_place), arguments, in_place)


def alltoall(tensor: Tensor, splits: Any, name: str | None, process_set: Any) -> int:
    """The result is the rows that were received, and how many came from each rank."""
    check_rows("alltoall", tensor)
    sent, decode = _wire.to_move(tensor)
    if splits is None:
        splits = []  # the core takes that for equal shares
    if not isinstance(splits, Tensor):
        splits = torch.tensor(splits, dtype=torch.int32, device="cpu")
    splits_device = splits.device
    if not _wire.can_reach(splits):
        splits = splits.cpu()
    output, received_splits = sent.new_empty(0), splits.new_empty(0)
    name = _library.name_or_next(name, process_set)
    buffers = sent, splits.contiguous(), output, received_splits
    arguments = *buffers, name.encode(), process_set.process_set_id
    function = _library.function_for("alltoall", sent)

    def result() -> tuple[Tensor, Tensor]:
        return decode(output), received_splits.to(splits_device)

    return _library.start(function, arguments, result)


def sparse_allreduce(
    tensor: Tensor, name: str | None, op: int, process_set: Any
) -> Callable[[], Tensor]:
    """A sparse tensor adds up the entries that have the same index, so gathering them is enough."""
    if op not in (basics.Average, basics.Sum):
        raise ValueError("A sparse tensor takes only op=hvd.Average and op=hvd.Sum.")
    name = _library.name_or_next(name, process_set)
    for_indices = allgather(tensor._indices().T, f"{name}.indices", process_set)
    for_values = allgather(tensor._values(), f"{name}.values", process_set)

    def finish() -> Tensor:
        indices, values = _library.finish(for_indices), _library.finish(for_values)
        if op == basics.Average:
            values = values / process_set.size()
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return finish
