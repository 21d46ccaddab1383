"""The collectives that carry gradients. None writes to a gradient, so backward() can go on."""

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


def start_dense(bucket: Bucket, settings: Settings) -> Transfer:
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
    if settings.groups is None:
        handle = mpi_ops.allreduce_async(tensors[0], **options)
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


def start_edited(slot: Slot, is_editor: bool, editors: int, settings: Settings) -> Transfer:
    """Gives the edited gradient to the ranks that had none yet when the others edited theirs."""
    gradient = slot.dense_gradient()
    share = gradient / editors if is_editor else torch.zeros_like(gradient)
    members = settings.process_set
    handle = mpi_ops.allreduce_async_(share, name=slot.name, op=mpi_ops.Sum, process_set=members)
    return lambda: {slot: mpi_ops.synchronize(handle)}


def finish_all(transfers: list[Transfer]) -> dict[Slot, torch.Tensor]:
    return {slot: result for finish in transfers for slot, result in finish().items()}
