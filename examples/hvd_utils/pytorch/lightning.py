"""The parts of Lightning's interfaces that only pass a call on to Horovod or to hvd_utils."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from hvd_utils.recipes import log_epoch


class HorovodEnvironment(ClusterEnvironment):
    """Tells Lightning that the processes are already running, and which rank this one is."""

    creates_processes_externally = True
    main_address = ""  # Horovod makes its own connections
    main_port = 0
    global_rank = staticmethod(hvd.rank)
    world_size = staticmethod(hvd.size)
    local_rank = staticmethod(hvd.local_rank)
    node_rank = staticmethod(hvd.cross_rank)

    @staticmethod
    def detect() -> bool:
        return launched()

    def set_world_size(self, size: int) -> None:
        """Do nothing, because the launcher sets the world size."""

    def set_global_rank(self, rank: int) -> None:
        """Do nothing, because the launcher sets the rank."""


class HorovodCollectives(ParallelStrategy):
    """The base of a strategy. It serves self.log, self.all_gather, samplers and checkpoints."""

    strategy_name = "horovod"
    is_distributed = True

    def __init__(self) -> None:
        rank_zero_only.rank = hvd.rank()  # otherwise every rank's logger would write
        super().__init__(cluster_environment=HorovodEnvironment())

    @property
    def distributed_sampler_kwargs(self) -> dict:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict:
        """Only rank 0 reads the checkpoint, so no shared disk is needed."""
        try:
            saved = super().load_checkpoint(path, *args, **kwargs) if self.is_global_zero else None
        except Exception as error:  # a corrupt file can raise any exception
            sys.exit(f"Cannot read {path}: {error}")
        return self.broadcast(saved)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        name = getattr(reduce_op, "name", reduce_op or "sum").lower()  # a string or a ReduceOp
        each = self.all_gather(tensor)
        if name in ("mean", "avg"):
            return each.sum(0) / self.world_size
        reductions = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}
        return reductions[name](each, dim=0)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        if sync_grads:
            return hvd.allgather(tensor[None].contiguous())
        return torch.stack(gather(tensor))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return hvd.broadcast_object(obj, src, name="broadcast")

    def barrier(self, name: str | None = None) -> None:
        hvd.barrier()


def sync_torchmetrics(model: LightningModule) -> None:
    """Make each of the model's metrics cover all ranks."""
    for metric in model.modules():
        if isinstance(metric, Metric):
            metric.dist_sync_fn = gather
            metric.distributed_available_fn = launched


def copy_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    """Broadcast as bytes, because stock Horovod rejects bool, bfloat16 and channels_last."""
    for number, tensor in enumerate(tensors):
        flat = tensor.detach().reshape(-1).contiguous()
        received = hvd.broadcast(flat.view(torch.uint8), 0, name=f"state.{number}")
        tensor.detach().copy_(received.view(tensor.dtype).view(tensor.shape))


def gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """Gather every rank's tensor, of any type and shape."""
    tensors = hvd.allgather_object(tensor.detach().cpu(), "gather")
    return [each.to(tensor.device) for each in tensors]


def launched() -> bool:
    """Whether this process was started by horovodrun, mpirun, or srun with MPI."""
    return any(map(os.getenv, ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")))


class EachOnce(DistributedSampler):
    """Yields each validation sample once. Lightning's own sampler pads shards with repeats."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))


class MetricsFile(Callback):
    """Prints what the model has logged in each epoch, and appends it to metrics.jsonl."""

    def __init__(self, folder: Path):
        self.folder = folder

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Reading the metrics runs an allreduce, so all ranks must do it, before the `if`.
        logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
        if trainer.is_global_zero:
            metrics = {"epoch": trainer.current_epoch + 1, "world_size": trainer.world_size}
            log_epoch(self.folder, metrics | dict(sorted(logged.items())))
