"""MNIST in MXNet Gluon: a complete data-parallel training script, in five lessons.

    python3 -m hvdbook run gluon_mnist --no-cuda       # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python gluon_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% accuracy on the shipped sample, and over 98% after two epochs of the full MNIST.
Read main, and then put in your own model and data. Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from hvd_utils import cores

# Horovod: MXNet reads its thread count at import, before hvd.local_size() is available.
threads = cores.thread_count(cores.ranks_on_this_host())
os.environ["OMP_NUM_THREADS"] = str(threads)

# ruff: noqa: E402
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Trainer, nn
from mxnet.gluon.data import DataLoader
from mxnet.optimizer import SGD, Optimizer

from hvd_utils import devices, flags, guards, mnist
from hvd_utils.arrays import Data, Split, check_data
from hvd_utils.metrics import Sums
from hvd_utils.mxnet.batches import as_dataset, stack, to_device
from hvd_utils.mxnet.gluon import Run, device_of
from hvd_utils.mxnet.schedule import Schedule


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = devices.choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    devices.log_devices(gpu, threads, args.no_cuda)

    data = Data(*load_mnist(args.data_dir))
    check_data(data, args.data_dir)  # exits if the ranks' data differ
    train_set = as_dataset(data.training)
    val_set = as_dataset(data.validation)
    sampler = ShardSampler(len(train_set), args.batch_size, args.seed)
    train_loader = DataLoader(train_set, batch_sampler=sampler, batchify_fn=stack)
    val_batches = val_shard(len(val_set), args.val_batch_size)
    val_loader = DataLoader(val_set, batch_sampler=val_batches, batchify_fn=stack)
    mx.random.seed(args.seed + hvd.rank())
    model = build_model()
    model.initialize(mx.init.Xavier(), device)
    model.hybridize()
    inputs, _ = to_device(stack([train_set[0]]), device)
    with mx.autograd.record():  # Gluon creates the weights when it first sees a batch
        model(inputs)

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch, so each
    # step must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(args.lr * hvd.size(), args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    trainer = hvd.DistributedTrainer(model.collect_params(), optimizer, compression=compression)
    schedule = Schedule(optimizer, lambda epoch: lr_factor(epoch, args))

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {"model": model, "optimizer": trainer, "schedule": schedule}
    about = {"model": "mnist_cnn", **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_loss", mode="min")
    mnist.check_same_data(run, data, args.data_dir)

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_parameters(model.collect_params(), root_rank=0)
    mx.nd.waitall()  # the broadcast is asynchronous

    for epoch in range(run.epoch, args.epochs):
        sampler.set_epoch(epoch, first_step=run.step)
        training = train(model, trainer, train_loader, run)
        validation = evaluate(model, val_loader)
        # You can change the learning rate here, with trainer.set_learning_rate.
        run.end_epoch(training | validation)
    run.finish()  # exits if the ranks' weights differ


# ---- Model ----
CLASSES = 10


def build_model() -> Block:
    model = nn.HybridSequential(prefix="")
    model.add(
        nn.HybridLambda(lambda F, images: F.expand_dims(images, axis=1)),  # one channel
        nn.Conv2D(16, kernel_size=5, activation="relu", prefix="conv1_"),
        nn.MaxPool2D(2),
        nn.Conv2D(32, kernel_size=5, activation="relu", prefix="conv2_"),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(128, activation="relu", prefix="dense1_"),
        nn.Dense(CLASSES, prefix="dense2_"),
    )
    return model


def build_optimizer(lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer. Give an lr_scheduler base_lr=lr, which the warm-up rises to."""
    return SGD(learning_rate=lr, momentum=args.momentum)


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


def train(model: Block, trainer: Trainer, loader: DataLoader, run: Run) -> dict:
    device = device_of(model)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for batch in run.steps(loader):
        inputs, targets = to_device(batch, device)  # mark: data
        with mx.autograd.record():
            loss = cross_entropy(model(inputs), targets)
        loss.backward()
        trainer.allreduce_grads()  # this and update() make up trainer.step()
        # Clip the gradients here, such as with clip_norm from hvd_utils.mxnet.gluon.
        trainer.update(len(loss))  # Horovod: this rank's batch size, not the global one
        run.add(train_loss=loss.mean())
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too.
    return run.end_training()


def evaluate(model: Block, loader: DataLoader) -> dict:
    """Whatever metrics this returns are printed and logged."""
    device = device_of(model)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    sums = Sums()
    for batch in loader:
        inputs, targets = to_device(batch, device)
        logits = model(inputs)
        sums.add(
            val_loss=cross_entropy(logits, targets).sum(),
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
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0
