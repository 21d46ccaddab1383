"""Files of unequal length in Gluon: agree on a step count, and pad the ranks that run out of data.

    python3 -m hvdbook run gluon_uneven --no-cuda
    python3 -m hvdbook run gluon_uneven --no-cuda -np 3 --file-sizes 4000 2001

The second command leaves one rank without a file. Expect about 90% on the shipped sample. The
pattern is in agree_on_steps and padded.
"""

from __future__ import annotations

import math
import os
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from hvd_utils import cores

# Horovod: MXNet reads its thread count at import, before hvd.local_size() is available.
os.environ["OMP_NUM_THREADS"] = str(cores.thread_count(cores.ranks_on_this_host()))

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Trainer, nn

from hvd_utils import flags, guards, recipes, uneven
from hvd_utils.arrays import Split
from hvd_utils.mxnet.recipes import pin_device, save_model, score_on
from hvd_utils.mxnet.state import weights_of


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    paths = list_files(folder / "files", args.file_sizes)
    validation = [mx.nd.array(array, device) for array in recipes.load_digits("t10k")]
    mx.random.seed(hvd.rank())
    model = build_model()
    model.initialize(mx.init.Xavier(), device)

    # Horovod 3/5: scale the learning rate.
    optimizer = mx.optimizer.SGD(learning_rate=args.lr * hvd.size(), momentum=0.9)
    # Horovod 4/5: average gradients.
    trainer = hvd.DistributedTrainer(model.collect_params(), optimizer)
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.collect_params(), root_rank=0)

    steps, samples = agree_on_steps(paths, args.batch_size)
    for epoch in range(args.epochs):
        batches = read_batches(paths, args.batch_size, epoch)
        loss = train_epoch(model, trainer, padded(batches, steps, args.batch_size), device)
        losses = hvd.allgather_object(loss, name="loss")
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "samples": samples}
            metrics["train_loss"] = sum(losses) / samples
            recipes.log_epoch(folder, metrics | score_on(model, *validation))
            save_model(model, folder / "model.params")
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model() -> Block:
    model = nn.HybridSequential()
    model.add(nn.Dense(128, activation="relu", in_units=784))
    model.add(nn.Dense(10, in_units=128))
    model.hybridize()
    return model


# ---- Data ----
def list_files(folder: Path, sizes: list[int]) -> list[Path]:
    """This rank's files, cut from the sample. With real data, take this slice of a sorted list."""
    numbers = range(len(sizes))[hvd.rank() :: hvd.size()]  # Horovod: one rank per file
    return uneven.write_files(folder, sizes, numbers)


def read_batches(paths: list[Path], batch_size: int, epoch: int) -> Iterator[Split]:
    """Read one file at a time. The last batch of each file may be short."""
    rng = np.random.default_rng([epoch, hvd.rank()])
    for number in rng.permutation(len(paths)):
        with np.load(paths[number]) as file:
            images = file["images"]
            labels = file["labels"]
        order = rng.permutation(len(labels))
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            yield Split(images[batch], labels[batch])


# ---- Training ----
def agree_on_steps(paths: list[Path], batch_size: int) -> tuple[int, int]:
    """Return the largest number of steps that any rank needs, and the total number of samples."""
    steps = 0
    samples = 0
    for path in paths:
        with np.load(path) as file:
            size = len(file["labels"])  # the images stay on disk
        steps += math.ceil(size / batch_size)
        samples += size
    all_steps = hvd.allgather_object(steps, name="steps")
    all_samples = hvd.allgather_object(samples, name="samples")
    return max(all_steps), sum(all_samples)


def padded(batches: Iterator[Split], steps: int, batch_size: int) -> Iterator[tuple]:
    """Yield exactly `steps` full batches, with a weight for each sample: 1, or 0 for padding."""
    nothing = Split(np.zeros((0, 784), np.float32), np.zeros(0, np.int64))
    for _ in range(steps):
        # Horovod: a rank that is out of data still takes the step, and contributes zero gradients.
        images, labels = next(batches, nothing)
        weights = np.ones(len(labels), np.float32)
        gap = (0, batch_size - len(labels))  # rows to add before, and after
        yield np.pad(images, [gap, (0, 0)]), np.pad(labels, gap), np.pad(weights, gap)


def train_epoch(
    model: Block, trainer: Trainer, batches: Iterator[tuple], device: mx.Context
) -> float:
    """Returns this rank's loss, summed over its samples."""
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    total_loss = 0.0
    for batch in batches:
        images, labels, weights = [mx.nd.array(array, device) for array in batch]
        with mx.autograd.record():
            loss = cross_entropy(model(images), labels) * weights
        loss.backward()
        trainer.step(len(labels))  # Horovod: the same on all ranks, padding included
        total_loss += float(loss.sum().asscalar())
    return total_loss


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--file-sizes", type=int, nargs="+", default=[900, 2600, 1500, 1001], help="in samples")
    add("--output-dir", type=Path, default=run, help="folder for data files, metrics and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    uneven.check_file_sizes(parser, args.file_sizes)
    recipes.require_new_folder(parser, args, "model.params", "files")
    return args


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0
