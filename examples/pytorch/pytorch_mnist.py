"""MNIST in PyTorch: a complete data-parallel training script, in five lessons.

    python3 -m hvdbook run pytorch_mnist --no-cuda       # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python pytorch_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% accuracy on the shipped sample, and over 98% after two epochs of the full MNIST.
Read main, and then put in your own model and data. Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader

from hvd_utils import cores, devices, flags, guards, mnist
from hvd_utils.arrays import Data, Split, check_data
from hvd_utils.metrics import Sums
from hvd_utils.pytorch.run import Run
from hvd_utils.pytorch.schedulers import step_scheduler
from hvd_utils.pytorch.training import as_dataset, averaged_gradients, model_tensors, to_device


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = devices.choose_gpu(gpus, hvd.local_rank())
    if gpu is not None:
        torch.cuda.set_device(gpu)
    torch.set_num_threads(cores.thread_count(hvd.local_size()))
    guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    devices.log_devices(gpu, torch.get_num_threads(), args.no_cuda)

    data = Data(*load_mnist(args.data_dir))
    check_data(data, args.data_dir)  # exits if the ranks' data differ
    train_set = as_dataset(data.training)
    val_set = as_dataset(data.validation)
    sampler = ShardSampler(len(train_set), args.batch_size, args.seed)
    train_loader = DataLoader(train_set, batch_sampler=sampler)
    val_loader = DataLoader(val_set, batch_sampler=val_shard(len(val_set), args.val_batch_size))
    torch.manual_seed(args.seed + hvd.rank())
    model = build_model().to("cpu" if gpu is None else "cuda")

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch, so each
    # step must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(model, args.lr * hvd.size(), args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    scheduler = build_scheduler(optimizer, data, args)
    schedule = LambdaLR(optimizer, lambda step: lr_factor(step / len(sampler), args))

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "scheduler": scheduler}
    about = {"model": "mnist_cnn", **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_loss", mode="min")
    mnist.check_same_data(run, data, args.data_dir)

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)

    for epoch in range(run.epoch, args.epochs):
        sampler.set_epoch(epoch, first_step=run.step)
        training = train(model, optimizer, schedule, train_loader, run)
        validation = evaluate(model, val_loader)
        step_scheduler(scheduler, schedule, validation["val_loss"])
        run.end_epoch(training | validation)
    run.finish()  # exits if the ranks' weights differ


# ---- Model ----
CLASSES = 10


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28)),  # one channel
        nn.Conv2d(1, 16, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, CLASSES),
    )


def build_optimizer(model: nn.Module, lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer, even with a learning rate per group. The warm-up rises to those values."""
    return SGD(model.parameters(), lr=lr, momentum=args.momentum)


def build_scheduler(optimizer: Optimizer, data: Data, args: Namespace) -> LRScheduler | None:
    """Return a scheduler here, such as StepLR or ReduceLROnPlateau. It steps after each epoch."""
    return None


# ---- Data ----
def load_mnist(folder: Path) -> Data:
    """The training and validation splits. Every rank must load the same samples, in one order."""
    training = mnist.read_split(folder, "train", CLASSES)
    validation = mnist.read_split(folder, "t10k", CLASSES)
    mean = training.images.mean()
    deviation = training.images.std()
    return Data(
        Split((training.images - mean) / deviation, training.labels),
        Split((validation.images - mean) / deviation, validation.labels),
        about={"image_size": 28, "mean": [mean / 255], "deviation": [deviation / 255]},
    )


class ShardSampler:
    """A batch sampler. For each step of an epoch, it gives the indices of this rank's samples."""

    def __init__(self, count: int, batch_size: int, seed: int):
        self.count = count
        self.seed = seed
        self.global_batch = hvd.size() * batch_size
        self.steps = count // self.global_batch
        if self.steps == 0:
            sys.exit(f"A global batch is more than all {count} samples. Lower --batch-size.")

    def set_epoch(self, epoch: int, first_step: int = 0) -> None:
        # Horovod: all ranks use the same shuffle, and each takes its slice of every global batch.
        order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
        batches = order[: self.steps * self.global_batch].reshape(self.steps, hvd.size(), -1)
        self.batches = batches[first_step:, hvd.rank()]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.batches)

    def __len__(self) -> int:
        return self.steps


def val_shard(count: int, batch_size: int) -> list[np.ndarray]:
    batches = np.split(np.arange(count), range(batch_size, count, batch_size))
    # Horovod: the ranks take batches in turn, so each sample counts exactly once, with no padding.
    return batches[hvd.rank() :: hvd.size()]


# ---- Training ----
def lr_factor(epoch: float, args: Namespace) -> float:
    """The share of the scaled learning rate. It rises from 1/N to 1 during the warm-up."""
    if epoch < args.warmup_epochs:
        start = 1 / hvd.size()
        return start + (1 - start) * epoch / args.warmup_epochs
    return 1


def train(
    model: nn.Module, optimizer: Optimizer, schedule: LambdaLR, loader: DataLoader, run: Run
) -> dict:
    model.train()
    device = next(model.parameters()).device
    for batch in run.steps(loader):
        inputs, targets = to_device(batch, device)  # mark: data
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        with averaged_gradients(optimizer):
            # Clip the gradients here, such as with nn.utils.clip_grad_norm_.
            optimizer.step()
        schedule.step()
        run.add(train_loss=loss)
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too.
    return run.end_training()


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader) -> dict:
    """Whatever metrics this returns are printed and logged."""
    model.eval()
    device = next(model.parameters()).device
    sums = Sums()
    for batch in loader:
        inputs, targets = to_device(batch, device)
        logits = model(inputs)
        sums.add(
            val_loss=cross_entropy(logits, targets, reduction="sum"),
            val_accuracy=(logits.argmax(1) == targets).sum(),
            val_samples=len(targets),
        )
    # Horovod: sum over the ranks, then divide. A mean of means is wrong if the shards differ.
    return sums.divided_by("val_samples")


# ---- Flags ----
def parse_args() -> Namespace:
    sample = flags.find_sample(__file__, "mnist-sample")
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data-dir", type=Path, default=sample, help="folder of IDX files in MNIST's format")
    add("--output-dir", type=Path, default=run, help="folder for checkpoints and metrics.jsonl")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=6, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--val-batch-size", "--test-batch-size", type=int, default=256, help="per process")
    add("--lr", "--base-lr", type=float, default=0.01, help="learning rate for one process")
    add("--warmup-epochs", type=float, default=1, help="epochs to go from lr to lr x processes")
    add("--momentum", type=float, default=0.9, help="SGD momentum")
    add("--seed", type=int, default=42, help="random seed for the weights and the data order")
    add("--log-interval", type=int, default=20, help="steps between progress reports")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    return args


if __name__ == "__main__":
    main()
