"""The collectives that carry gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from horovod.torch import _collectives, _wire, mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot, count_users
from horovod.torch._wire import Reduction
from horovod.torch.compression import Compression
from torch import Tensor

Transfer = Callable[[], dict[Slot, Tensor]]  # waits, and returns the results
ALL_RANKS = 2  # as in Reach, in horovod/common/shared_memory/host_group.h


def goes_by_shared_memory(slot: Slot, settings: Settings) -> bool:
    if not slot.parameter.is_cpu and _wire.can_reach(slot.parameter):
        return False
    reach_of = mpi_ops._basics.MPI_LIB_CTYPES.horovod_shared_memory_reach
    return reach_of(settings.process_set.process_set_id) == ALL_RANKS


def own_part(slot: Slot, settings: Settings) -> Slot:
    if settings.op == mpi_ops.Sum:
        slot.share_out_the_sum(settings.process_set.size())
    return slot


class Bucket:
    """Gradients that travel together, each as a tensor of its own."""

    def __init__(self, slots: Sequence[Slot], settings: Settings) -> None:
        self.slots = sorted(slots, key=lambda slot: slot.name)  # the order that all ranks share
        self.latest_first = slots[::-1]
        self.settings = settings

    def wait_for_other_streams(self) -> None:
        """A model may run some of its layers, and so their backward pass, on a side stream."""
        for stream in {slot.stream for slot in self.slots} - {None}:
            current = torch.cuda.current_stream(stream.device)
            if current != stream:
                current.wait_stream(stream)

    def start(self, may_overwrite: bool = False) -> Transfer:
        """Before the negotiation, the gradients must stay as they are: backward() may go on."""
        settings = self.settings
        self.wait_for_other_streams()
        gradients = [own_part(slot, settings).dense_gradient() for slot in self.slots]
        op, factor = settings.op, settings.gradient_predivide_factor
        if settings.compression is Compression.fp16 and op == mpi_ops.Average and factor == 1.0:
            # Divide first: one rank's gradient may be too large for float16, where the mean is not.
            gradients = [gradient / settings.process_set.size() for gradient in gradients]
            op = mpi_ops.Sum
        tensors, contexts = zip(*map(settings.compression.compress, gradients))
        # Autograd may give two parameters views of one gradient.
        in_place = may_overwrite and all(count_users(tensor) == 1 for tensor in tensors)
        in_shared_memory = goes_by_shared_memory(self.slots[0], settings)
        keeps_bfloat16 = in_shared_memory and op in (mpi_ops.Average, mpi_ops.Sum)
        reduction = Reduction(op, 1 / factor, factor, settings.process_set, keeps_bfloat16)

        # In the order of their memory, gradients need no copy.
        may_turn = may_overwrite and settings.compression is Compression.none
        turned = [may_turn and slot.is_channels_last for slot in self.slots]
        sent = [each.movedim(1, -1) if turn else each for each, turn in zip(tensors, turned)]
        group = sent if len(sent) > 1 else sent[0]
        handle = _collectives.allreduce(group, self.slots[0].name, reduction, in_place)

        def finish() -> dict[Slot, Tensor]:
            outputs = _collectives.listed(mpi_ops.synchronize(handle))
            outputs = [each.movedim(-1, 1) if turn else each for each, turn in zip(outputs, turned)]
            results = tensors if in_place else outputs
            return dict(zip(self.slots, map(settings.compression.decompress, results, contexts)))

        return finish

    def seal(self) -> None:
        """Its gradients have no memory in common, and so each one's stamp seals itself."""


def start_sparse(slot: Slot, sparse_dim: int, settings: Settings) -> Transfer:
    if settings.op not in (mpi_ops.Average, mpi_ops.Sum):
        raise NotImplementedError("With this op, sparse gradients need sparse_as_dense=True.")
    gradient = own_part(slot, settings).sparse_gradient(sparse_dim)
    wait = mpi_ops.sparse_allreduce_async(gradient, slot.name, settings.op, settings.process_set)
    return lambda: {slot: wait()}


def finish_all(transfers: list[Transfer]) -> dict[Slot, Tensor]:
    return {slot: result for finish in transfers for slot, result in finish().items()}
