"""Horovod in Lightning 2, which dropped it: a strategy and a cluster environment to copy.

    hvdbook run pytorch_lightning_mnist --no-cuda
    hvdbook run pytorch_lightning_mnist --no-cuda --batches-per-allreduce 2 --clip 1

Under horovodrun or mpirun it uses Horovod; started with plain python, it is plain Lightning.
Expect about 90% on the shipped sample. Copy all down to build_trainer as it is.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import gzip
import json
import math
import os
import signal
import sys
import time
import warnings
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import lightning
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Accuracy, Metric

CHECKPOINT = "checkpoint.ckpt"
Split = tuple[np.ndarray, np.ndarray]  # images and labels


class HorovodEnvironment(ClusterEnvironment):
    """Tells Lightning that the processes are there already, and which one this is."""

    creates_processes_externally = True
    main_address, main_port = "", 0  # Horovod makes its own connections
    global_rank, world_size = staticmethod(hvd.rank), staticmethod(hvd.size)
    local_rank, node_rank = staticmethod(hvd.local_rank), staticmethod(hvd.cross_rank)

    def __init__(self) -> None:
        hvd.init()
        rank_zero_only.rank = hvd.rank()  # or every rank's logger would write

    @staticmethod
    def detect() -> bool:
        return launched()

    def set_world_size(self, size: int) -> None:
        """The launcher has decided that."""

    def set_global_rank(self, rank: int) -> None:
        """And that."""


class HorovodStrategy(ParallelStrategy):
    """For a Trainer with devices=1: each process drives one."""

    strategy_name, is_distributed = "horovod", True

    def __init__(self) -> None:
        super().__init__(cluster_environment=HorovodEnvironment())

    @property
    def root_device(self) -> torch.device:
        if (device := self.parallel_devices[0]).type != "cuda":
            return device
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    @property
    def distributed_sampler_kwargs(self) -> dict:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def setup(self, trainer: lightning.Trainer) -> None:
        super().setup(trainer)
        copy_from_rank_0([*self.model.parameters(), *self.model.buffers()])
        # Horovod: torchmetrics looks for torch.distributed, and without it covers one rank.
        for metric in self.model.modules():
            if isinstance(metric, Metric):
                # mark: metric-sync
                metric.dist_sync_fn, metric.distributed_available_fn = gather, launched

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Average before Lightning unscales, clips and steps. No optimizer is wrapped."""
        module = self.lightning_module
        if module.automatic_optimization and module.trainer.fit_loop._should_accumulate():
            return
        # Horovod: all must send the same tensors, even where a rank's batch left a layer unused.
        has_grad = torch.tensor([float(w.grad is not None) for w in module.parameters()])
        used = hvd.allreduce(has_grad, name="used").tolist()
        handles = []
        for name, weight in compress(module.named_parameters(), used):
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            grad = grad.float() if grad.dtype == torch.bfloat16 else grad  # which it cannot reduce
            handles.append((weight, hvd.allreduce_async(grad.contiguous(), name=name)))
        for weight, handle in handles:
            weight.grad = torch.empty_like(weight).copy_(hvd.synchronize(handle))

    def on_validation_start(self) -> None:
        """BatchNorm's statistics differ by rank. Score those that are saved, which are rank 0's."""
        super().on_validation_start()
        copy_from_rank_0(self.model.buffers())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict:
        """Rank 0 alone reads it, so no shared disk is needed."""
        try:
            saved = super().load_checkpoint(path, *args, **kwargs) if self.is_global_zero else None
        except Exception as error:  # a damaged file can raise anything
            sys.exit(f"Cannot read {path}: {error}")
        return self.broadcast(saved)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        name = getattr(reduce_op, "name", reduce_op or "sum").lower()  # a word or a ReduceOp
        each = self.all_gather(tensor)
        if name in ("mean", "avg"):
            return each.sum(0) / self.world_size
        return {"sum": each.sum, "max": each.amax, "min": each.amin}[name](0)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        if sync_grads:
            return hvd.allgather(tensor[None].contiguous())
        return torch.stack(gather(tensor))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return hvd.broadcast_object(obj, src, name="broadcast")

    def barrier(self, name: str | None = None) -> None:
        hvd.barrier()


def copy_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    """As bytes, since Horovod refuses bool, bfloat16 and channels_last."""
    for number, tensor in enumerate(tensors):
        flat = tensor.detach().reshape(-1).contiguous()
        received = hvd.broadcast(flat.view(torch.uint8), 0, name=f"state.{number}")
        tensor.detach().copy_(received.view(tensor.dtype).view(tensor.shape))


def gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """Each rank's tensor, whatever its type and shape."""
    return [one.to(tensor.device) for one in hvd.allgather_object(tensor.detach().cpu(), "gather")]


def launched() -> bool:
    """By horovodrun, by mpirun, or by srun with MPI."""
    return any(map(os.getenv, ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")))


def build_trainer(no_cuda: bool, **options: Any) -> lightning.Trainer:
    cuda = torch.cuda.is_available() and not no_cuda and (hvd.cuda_built() or not launched())
    strategy = HorovodStrategy() if launched() else "auto"
    accelerator = "cuda" if cuda else "cpu"
    return lightning.Trainer(strategy=strategy, accelerator=accelerator, devices=1, **options)


# ---- Ordinary Lightning ----
class Classifier(lightning.LightningModule):
    def __init__(self, lr: float, folder: Path) -> None:
        super().__init__()
        self.network, self.lr, self.folder = build_model(), lr, folder
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def configure_optimizers(self) -> Optimizer:
        return SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def on_train_start(self) -> None:
        # Horovod: the rate grows with the global batch. Here, as a checkpoint brings its own.
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.lr * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def training_step(self, batch: list, index: int) -> torch.Tensor:
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list, index: int) -> None:
        logits = self.network(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("val_loss", cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("val_accuracy", self.accuracy)

    def on_train_epoch_end(self) -> None:
        # Horovod: reading these reduces them, so all ranks must, before the `if`.
        logged = {key: value.item() for key, value in self.trainer.callback_metrics.items()}
        if self.trainer.is_global_zero:
            metrics = {"epoch": self.current_epoch + 1, "world_size": self.trainer.world_size}
            log_epoch(self.folder, metrics | dict(sorted(logged.items())))


class EachOnce(DistributedSampler):
    """For validation. The sampler that Lightning would add repeats samples to even the shares."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))


def main() -> None:
    args = parse_args()
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # the logs are there
    saver = ModelCheckpoint(args.output_dir, "checkpoint", enable_version_counter=False)
    trainer = build_trainer(
        args.no_cuda,
        max_epochs=args.epochs,
        accumulate_grad_batches=args.batches_per_allreduce,
        gradient_clip_val=args.clip,
        logger=CSVLogger(args.output_dir, name="logs"),
        callbacks=[saver],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rank, size = trainer.global_rank, trainer.world_size
    counts = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    if size == 1 and any(int(os.getenv(name) or 1) > 1 for name in counts):
        sys.exit("Several processes were started, but Lightning sees 1. Launch with horovodrun.")
    if launched() and "OMP_NUM_THREADS" not in os.environ:
        share = min((os.cpu_count() or 1) // hvd.local_size(), len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(share, 1))

    data, held = (TensorDataset(*map(torch.from_numpy, load_digits(s))) for s in ("train", "t10k"))
    if size * args.batch_size > len(data):
        sys.exit(f"{size} x {args.batch_size} is more than all samples. Lower --batch-size.")
    # With a sampler of its own, one process sees the order that many do.
    sampler = DistributedSampler(data, size, rank, drop_last=True)
    training = DataLoader(data, args.batch_size, sampler=sampler, drop_last=True)
    validation = DataLoader(held, 256, sampler=EachOnce(held, size, rank))

    torch.manual_seed(rank)  # so that it takes the broadcast to make the ranks equal
    model, path = Classifier(args.lr, args.output_dir), args.output_dir / CHECKPOINT
    path = trainer.strategy.broadcast(path if path.exists() else None)  # Horovod: as rank 0 sees it
    if args.resume and not path:
        trainer.print(f"No checkpoint in {args.output_dir}, so starting afresh.")
    try:
        trainer.fit(model, training, validation, ckpt_path=path, weights_only=True)
    except SIGTERMException:
        sys.exit(128 + signal.SIGTERM)  # Lightning would exit with 0, as if the job had finished
    if launched():
        check_replicas(weight.detach().cpu().numpy() for weight in model.parameters())


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--batches-per-allreduce", type=int, default=1, help="batches to accumulate for a step")
    add("--clip", type=float, default=0, help="the greatest norm of the gradient, or 0 for any")
    add("--resume", action="store_true", help="go on from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="for the checkpoint, metrics.jsonl and logs")
    add("--epochs", type=int, default=5, help="in all, with those before a resume")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one batch of one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr", "batches_per_allreduce"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if not args.clip >= 0:
        parser.error("--clip must be 0 or more")
    used = any((args.output_dir / name).exists() for name in (CHECKPOINT, "metrics.jsonl"))
    if used and not args.resume:
        parser.error(f"{args.output_dir} holds a run already. Add --resume, or change the folder.")
    return args


# ---- The same in the other recipes ----
def load_digits(split: str) -> Split:
    """Flat images from 0 to 1, and their labels. The split is train or t10k."""
    places = (folder / "data/mnist-sample" for folder in Path(__file__).resolve().parents)
    folder = next(filter(Path.is_dir, places), Path("data/mnist-sample"))
    try:
        images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot read {folder}: {error}. `hvdbook new` copies a recipe with its data.")


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl, unless they are there."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.jsonl").open("a+") as file:
        file.seek(0)
        if (line := json.dumps(metrics) + "\n") not in file:
            file.write(line)
            print("  ".join(f"{k} {round(v, 4)}" for k, v in metrics.items()), flush=True)


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    checksum = zlib.crc32(b"".join(array.tobytes() for array in weights))
    if len(set(hvd.allgather_object(checksum))) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
