"""The collectives that carry gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
from horovod.common.util import split_list
from horovod.torch import mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot
from horovod.torch.compression import Compression

Bucket = tuple[Slot, ...]  # gradients that travel together
Transfer = Callable[[], dict[Slot, torch.Tensor]]  # waits, and returns the results
ALL_RANKS = 2  # as in Reach, in horovod/common/shared_memory/host_group.h


def share_memory(settings: Settings) -> bool:
    reach_of = mpi_ops._basics.MPI_LIB_CTYPES.horovod_shared_memory_reach
    return reach_of(settings.process_set.process_set_id) == ALL_RANKS


def has_its_memory_to_itself(tensor: torch.Tensor) -> bool:
    """Autograd may give two parameters views of one gradient."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage`


def buckets(slots: list[Slot], settings: Settings) -> list[Bucket]:
    if settings.groups is None:
        return [(slot,) for slot in slots]
    if isinstance(settings.groups, list):
        left = {slot.parameter: slot for slot in slots}
        groups = [[left.pop(each) for each in group if each in left] for group in settings.groups]
        groups += [[slot] for slot in left.values()]
    else:
        groups = split_list(slots, settings.groups)
    return [tuple(group) for group in groups if group]


def own_part(slot: Slot, settings: Settings) -> Slot:
    if settings.op == mpi_ops.Sum:
        slot.share_out_the_sum(settings.process_set.size())
    return slot


def start_dense(bucket: Bucket, settings: Settings, may_overwrite: bool = False) -> Transfer:
    """Before the negotiation, the gradients must stay as they are: backward() may go on."""
    gradients = [own_part(slot, settings).dense_gradient() for slot in bucket]
    options = {
        "name": bucket[0].name,
        "op": settings.op,
        "prescale_factor": 1 / settings.gradient_predivide_factor,
        "postscale_factor": settings.gradient_predivide_factor,
        "process_set": settings.process_set,
    }
    in_float16 = settings.compression is Compression.fp16 and settings.op == mpi_ops.Average
    if in_float16 and settings.gradient_predivide_factor == 1.0:
        # Divide first: one rank's gradient may be too large for float16, where the mean is not.
        gradients = [gradient / settings.process_set.size() for gradient in gradients]
        options["op"] = mpi_ops.Sum
    tensors, contexts = zip(*map(settings.compression.compress, gradients))
    in_place = may_overwrite and all(map(has_its_memory_to_itself, tensors))
    if settings.groups is None:
        start = mpi_ops.allreduce_async_ if in_place else mpi_ops.allreduce_async
        handle = start(tensors[0], **options)
    elif in_place:
        handle = mpi_ops.grouped_allreduce_async_(tensors, **options)
    else:
        handle = mpi_ops.grouped_allreduce_async(tensors, **options)

    def finish() -> dict[Slot, torch.Tensor]:
        outputs = mpi_ops.synchronize(handle)
        outputs = [outputs] if settings.groups is None else outputs
        return dict(zip(bucket, map(settings.compression.decompress, outputs, contexts)))

    return finish


def start_sparse(slot: Slot, sparse_dim: int, settings: Settings) -> Transfer:
    if settings.op not in (mpi_ops.Average, mpi_ops.Sum):
        raise NotImplementedError("With this op, sparse gradients need sparse_as_dense=True.")
    gradient = own_part(slot, settings).sparse_gradient(sparse_dim)
    wait = mpi_ops.sparse_allreduce_async(gradient, slot.name, settings.op, settings.process_set)
    return lambda: {slot: wait()}


def finish_all(transfers: list[Transfer]) -> dict[Slot, torch.Tensor]:
    return {slot: result for finish in transfers for slot, result in finish().items()}
