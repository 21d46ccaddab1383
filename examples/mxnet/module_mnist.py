"""MNIST in MXNet Module: a complete data-parallel training script, in five lessons.

    python3 -m hvdbook run module_mnist --no-cuda       # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python module_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% accuracy on the shipped sample, and over 98% after two epochs of the full MNIST.
Read main, and then put in your own model and data. Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from hvd_utils import cores

# Horovod: MXNet reads its thread count at import, before hvd.local_size() is available.
threads = cores.thread_count(cores.ranks_on_this_host())
os.environ["OMP_NUM_THREADS"] = str(threads)
os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # hide the backend notice on every rank

# ruff: noqa: E402
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.io import DataBatch, DataIter
from mxnet.module import Module
from mxnet.optimizer import SGD, Optimizer

from hvd_utils import devices, flags, guards, mnist
from hvd_utils.arrays import Data, Split, check_data, count_samples
from hvd_utils.metrics import Sums
from hvd_utils.mxnet.module import Run, quiet_logger
from hvd_utils.mxnet.schedule import Schedule


def main() -> None:
    args = parse_args()
    if args.fp16_allreduce:
        sys.exit("Horovod cannot do --fp16-allreduce for Module. Leave it out, or use Gluon.")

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
    sampler = ShardSampler(count_samples(data.training), args.batch_size, args.seed)
    val_batches = val_shard(count_samples(data.validation), args.val_batch_size)
    train_loader = Loader(data.training, sampler, args.batch_size)
    val_loader = Loader(data.validation, val_batches, args.val_batch_size)
    mx.random.seed(args.seed + hvd.rank())
    model = Module(build_model(), context=device, logger=quiet_logger())
    model.bind(train_loader.provide_data, train_loader.provide_label)
    model.init_params(mx.init.Xavier())

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch, so each
    # step must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(model.symbol, args.lr * hvd.size(), args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    # A kvstore would silently bypass Horovod. Give fit() the wrapped optimizer, and not a name.
    model.init_optimizer(kvstore=None, optimizer=hvd.DistributedOptimizer(optimizer))
    schedule = Schedule(optimizer, lambda epoch: lr_factor(epoch, args))

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    about = {"model": "mnist_cnn", **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_loss", mode="min")
    mnist.check_same_data(run, data, args.data_dir)

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    weights, statistics = model.get_params()
    hvd.broadcast_parameters(weights | statistics, root_rank=0)
    model.set_params(weights, statistics)  # Module computes with copies, so refresh them

    for epoch in range(run.epoch, args.epochs):
        sampler.set_epoch(epoch, first_step=run.step)
        training = train(model, train_loader, run)
        validation = evaluate(model, val_loader)
        # You can change the learning rate here, with optimizer.set_learning_rate.
        run.end_epoch(training | validation)
    run.finish()  # exits if the ranks' weights differ


# ---- Model ----
CLASSES = 10


def build_model() -> mx.sym.Symbol:
    net = mx.sym.Variable("data").expand_dims(axis=1)  # one channel
    net = mx.sym.Convolution(net, num_filter=16, kernel=(5, 5), name="conv1").relu()
    net = mx.sym.Pooling(net, pool_type="max", kernel=(2, 2), stride=(2, 2))
    net = mx.sym.Convolution(net, num_filter=32, kernel=(5, 5), name="conv2").relu()
    net = mx.sym.Pooling(net, pool_type="max", kernel=(2, 2), stride=(2, 2))
    net = mx.sym.FullyConnected(net.flatten(), num_hidden=128, name="dense1").relu()
    net = mx.sym.FullyConnected(net, num_hidden=CLASSES, name="dense2")
    return mx.sym.SoftmaxOutput(net, name="softmax")


def build_optimizer(symbol: mx.sym.Symbol, lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer. Give an lr_scheduler base_lr=lr. To clip, pass clip_gradient."""
    sum_to_mean = 1 / args.batch_size  # Horovod: this rank's batch size, not the global one
    return SGD(learning_rate=lr, momentum=args.momentum, rescale_grad=sum_to_mean, sym=symbol)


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


class Loader(DataIter):
    def __init__(self, split: Split, sampler: Iterable[np.ndarray], batch_size: int):
        self.split = split
        self.sampler = sampler
        self.provide_data = [("data", (batch_size, *split.images.shape[1:]))]
        self.provide_label = [("softmax_label", (batch_size, *split.labels.shape[1:]))]

    def __iter__(self) -> Iterator[DataBatch]:
        for indices in self.sampler:
            inputs, targets = [mx.nd.array(array[indices]) for array in self.split]  # mark: data
            yield DataBatch([inputs], [targets])


# ---- Training ----
def lr_factor(epoch: float, args: Namespace) -> float:
    """The share of the scaled learning rate. It rises from 1/N to 1 during the warm-up."""
    if epoch < args.warmup_epochs:
        start = 1 / hvd.size()
        return start + (1 - start) * epoch / args.warmup_epochs
    return 1


def train(model: Module, loader: DataIter, run: Run) -> dict:
    remaining = run.begin_fit(loader)
    if remaining:  # a resumed epoch may have only its validation left
        model.fit(
            remaining,
            eval_metric=mx.metric.CrossEntropy(name="train_loss"),
            batch_end_callback=[run.after_batch],  # put your own callbacks first
            begin_epoch=run.epoch,
            num_epoch=run.epoch + 1,
        )
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too.
    return run.end_training()


def evaluate(model: Module, loader: DataIter) -> dict:
    """Whatever metrics this returns are printed and logged."""
    sums = Sums()
    for batch in loader:
        model.forward(batch, is_train=False)
        probabilities = model.get_outputs()[0].as_in_context(mx.cpu())
        targets = batch.label[0]
        sums.add(
            val_loss=-(probabilities.pick(targets) + 1e-12).log().sum(),
            val_accuracy=(probabilities.argmax(1) == targets).sum(),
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
