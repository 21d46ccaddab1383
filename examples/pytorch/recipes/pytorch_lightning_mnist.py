"""Horovod in Lightning 2, which dropped it: a strategy to copy.

    python3 -m hvdbook run pytorch_lightning_mnist --no-cuda
    python3 -m hvdbook run pytorch_lightning_mnist --no-cuda --batches-per-allreduce 2 --clip 1

Under horovodrun or mpirun it uses Horovod; started with plain python, it is plain Lightning. Expect
about 90% on the shipped sample. The pattern is in HorovodStrategy.
"""

from __future__ import annotations

import itertools
import sys
import warnings
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Accuracy

from hvd_utils import cores, flags, guards, preemption, recipes
from hvd_utils.pytorch import lightning as adapters
from hvd_utils.pytorch.recipes import load_tensors
from hvd_utils.pytorch.training import weights_of

CHECKPOINT = "checkpoint.ckpt"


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
        callbacks=[adapters.MetricsFile(args.output_dir), saver],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    torch.set_num_threads(cores.thread_count(cores.ranks_on_this_host()))
    guards.check_launch(trainer.strategy.root_device.index)
    folder = recipes.open_folder(args.output_dir)

    training, validation = build_loaders(args.batch_size, trainer.global_rank, trainer.world_size)
    torch.manual_seed(trainer.global_rank)  # ranks start different, until the broadcast
    model = Classifier(args.lr)
    path = folder / CHECKPOINT
    path = trainer.strategy.broadcast(path if path.exists() else None)  # Horovod: rank 0 decides
    if args.resume and not path:
        trainer.print(f"No checkpoint in {folder}, so starting afresh.")
    try:
        trainer.fit(model, training, validation, ckpt_path=path, weights_only=True)
    except SIGTERMException:
        sys.exit(preemption.STATUS)  # Lightning would exit with 0, as if the job had finished
    guards.check_replicas(weights_of(model))


# ---- Horovod for Lightning ----
class HorovodStrategy(adapters.HorovodCollectives):
    """Use it with Trainer(devices=1), because each process drives one device."""

    def __init__(self) -> None:
        hvd.init()  # Horovod 1/5: init.
        super().__init__()

    @property
    def root_device(self) -> torch.device:
        """Horovod 2/5: pin the device."""
        device = self.parallel_devices[0]
        if device.type != "cuda":
            return device
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    def setup(self, trainer: lightning.Trainer) -> None:
        super().setup(trainer)
        # Horovod 5/5: broadcast.
        adapters.copy_from_rank_0([*self.model.parameters(), *self.model.buffers()])
        adapters.sync_torchmetrics(self.model)  # left alone, a metric would cover only one rank

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Horovod 4/5: average gradients, before Lightning unscales, clips and steps."""
        module = self.lightning_module
        if module.automatic_optimization and module.trainer.fit_loop._should_accumulate():
            return
        # Horovod: all ranks must send the same tensors, even if a rank's batch skipped a layer.
        has_gradient = [float(weight.grad is not None) for weight in module.parameters()]
        is_used = hvd.allreduce(torch.tensor(has_gradient), name="used").tolist()
        handles = []
        for name, weight in itertools.compress(module.named_parameters(), is_used):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if gradient.dtype == torch.bfloat16:  # which stock Horovod cannot reduce
                gradient = gradient.float()
            handle = hvd.allreduce_async(gradient.contiguous(), name=name)
            handles.append((weight, handle))
        for weight, handle in handles:
            weight.grad = torch.empty_like(weight).copy_(hvd.synchronize(handle))

    def on_validation_start(self) -> None:
        """BatchNorm's statistics differ by rank. Validate with rank 0's, which are saved."""
        super().on_validation_start()
        adapters.copy_from_rank_0(self.model.buffers())


def build_trainer(no_cuda: bool, **options: Any) -> lightning.Trainer:
    launched = adapters.launched()  # by horovodrun or mpirun
    cuda = torch.cuda.is_available() and not no_cuda and (hvd.cuda_built() or not launched)
    strategy = HorovodStrategy() if launched else "auto"
    accelerator = "cuda" if cuda else "cpu"
    return lightning.Trainer(strategy=strategy, accelerator=accelerator, devices=1, **options)


# ---- Model ----
def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.network = build_model()
        self.lr = lr
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def on_train_start(self) -> None:
        # Horovod 3/5: scale the learning rate. Do it here, as a checkpoint restores its own rate.
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.lr * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def training_step(self, batch: list, index: int) -> torch.Tensor:
        images, labels = batch
        loss = cross_entropy(self.network(images), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list, index: int) -> None:
        images, labels = batch
        logits = self.network(images)
        self.accuracy.update(logits, labels)
        self.log("val_loss", cross_entropy(logits, labels), sync_dist=True)
        self.log("val_accuracy", self.accuracy)


# ---- Data ----
def build_loaders(batch_size: int, rank: int, size: int) -> tuple[DataLoader, DataLoader]:
    """The training loader and the validation loader."""
    training = TensorDataset(*load_tensors("train", "cpu"))
    validation = TensorDataset(*load_tensors("t10k", "cpu"))
    if size * batch_size > len(training):
        sys.exit(f"{size} x {batch_size} is more than all samples. Lower --batch-size.")
    # With an explicit sampler, a single process sees the same order as several do.
    sampler = DistributedSampler(training, size, rank, drop_last=True)
    return (
        DataLoader(training, batch_size, sampler=sampler, drop_last=True),
        DataLoader(validation, 256, sampler=adapters.EachOnce(validation, size, rank)),
    )


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--batches-per-allreduce", type=int, default=1, help="batches to accumulate for a step")
    add("--clip", type=float, default=0, help="maximum gradient norm, or 0 for no clipping")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint, metrics and logs")
    add("--epochs", type=int, default=5, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one batch of one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_not_negative(parser, args, "clip")
    recipes.require_new_folder_or_resume(parser, args, CHECKPOINT)
    return args


if __name__ == "__main__":
    main()
