"""torch.distributed under Horovod's names, so that hvd_utils also serves a script that uses DDP.

PyTorch matches collectives by their order, so it has no use for their names.
"""

from __future__ import annotations

import os

import torch.distributed as dist
from torch import Tensor, nn

is_initialized = dist.is_initialized
rank = dist.get_rank
size = dist.get_world_size


def local_rank() -> int:
    return int(os.getenv("LOCAL_RANK", "0"))  # torchrun sets this variable and the next


def local_size() -> int:
    return int(os.getenv("LOCAL_WORLD_SIZE", "1"))


def cuda_built() -> bool:
    """Unlike Horovod, DDP can use any GPU that PyTorch finds."""
    return True


def mpi_enabled() -> bool:
    return dist.get_backend() == "mpi"


def allgather_object(item: object, name: str) -> list:
    items = [None] * size()
    dist.all_gather_object(items, item)
    return items


def allreduce_(tensor: Tensor, name: str) -> Tensor:
    """Average the tensor over the ranks, in place."""
    dist.all_reduce(tensor)
    return tensor.div_(size())


def broadcast_state(model: nn.Module) -> None:
    """Give all ranks the weights and the buffers of rank 0."""
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, src=0)
