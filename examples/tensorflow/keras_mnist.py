"""MNIST in Keras 3: a complete data-parallel training script, in five lessons.

    python3 -m hvdbook run keras_mnist --no-cuda       # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python keras_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% accuracy on the shipped sample, and over 98% after two epochs of the full MNIST.
Read main, and then put in your own model and data. Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import itertools
import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"  # override ~/.keras: Horovod needs TensorFlow
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices on every rank
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # faster convolutions, often off by default

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from hvd_utils import cores, devices, flags, guards, mnist
from hvd_utils.arrays import Data, Split, check_data, count_samples, take
from hvd_utils.keras.callbacks import RunCallback
from hvd_utils.keras.metrics import pooled_metrics
from hvd_utils.keras.run import Run
from hvd_utils.keras.schedule import Schedule
from hvd_utils.keras.stock import repair_stock_horovod
from hvd_utils.keras.training import check_logits, model_variables, set_threads


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not args.no_cuda else []
    gpu = devices.choose_gpu(len(gpus), hvd.local_rank())
    tf.config.set_visible_devices([] if gpu is None else gpus[gpu], "GPU")
    if gpu is not None:
        tf.config.experimental.set_memory_growth(gpus[gpu], True)  # leave some memory for NCCL
    threads = cores.thread_count(hvd.local_size())
    set_threads(threads)
    with tf.device("CPU"):  # on a shared GPU, NCCL would fail before the check could explain
        guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    devices.log_devices(gpu, threads, args.no_cuda)

    data = Data(*load_mnist(args.data_dir))
    check_data(data, args.data_dir)  # exits if the ranks' data differ
    sampler = ShardSampler(count_samples(data.training), args.batch_size, args.seed)
    keras.utils.set_random_seed(args.seed + hvd.rank())
    model = build_model()
    model(get_batch(data.training, np.arange(1))[0])  # builds a model that has no Input layer

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch, so each
    # step must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(args.lr * hvd.size(), args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    repair_stock_horovod()  # under Keras 3, its DistributedOptimizer would average nothing
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=False)  # no XLA for Horovod
    check_logits(model)
    schedule = Schedule(optimizer, lambda epoch: lr_factor(epoch, args))

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {"model": model, "schedule": schedule, "callbacks": build_callbacks(args)}
    about = {"model": "mnist_cnn", **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_loss", mode="min")
    mnist.check_same_data(run, data, args.data_dir)

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_variables(model_variables(model), root_rank=0)

    train(model, data, sampler, run, args)
    run.finish()  # exits if the ranks' weights differ


# ---- Model ----
CLASSES = 10


def build_model() -> keras.Model:
    """The model returns logits, because the loss applies the softmax."""
    return keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Reshape((28, 28, 1)),  # one channel
            keras.layers.Conv2D(16, kernel_size=5, activation="relu"),
            keras.layers.MaxPooling2D(2),
            keras.layers.Conv2D(32, kernel_size=5, activation="relu"),
            keras.layers.MaxPooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(CLASSES),
        ]
    )


def build_optimizer(lr: float, args: Namespace) -> keras.Optimizer:
    """Use any optimizer. Clipping options, such as global_clipnorm, apply after the averaging."""
    return keras.optimizers.SGD(lr, momentum=args.momentum)


def build_callbacks(args: Namespace) -> list[keras.callbacks.Callback]:
    """List your callbacks here, such as EarlyStopping, ModelCheckpoint or TensorBoard."""
    return []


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


def get_batch(split: Split, indices: np.ndarray) -> tuple:
    """The inputs and the targets. Each may be a dictionary, with the names that the model uses."""
    return take(split, indices)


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


def all_epochs(sampler: ShardSampler, first_epoch: int, first_step: int) -> Iterator[np.ndarray]:
    """One epoch's batches follow another's without end, because fit does the counting."""
    for epoch in itertools.count(first_epoch):
        sampler.set_epoch(epoch, first_step if epoch == first_epoch else 0)
        yield from sampler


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


def train(model: keras.Model, data: Data, sampler: ShardSampler, run: Run, args: Namespace) -> None:
    shard = all_epochs(sampler, run.epoch, run.step)
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too. It also
    # runs the callbacks from build_callbacks, and after each epoch it evaluates and saves.
    callback = RunCallback(run, lambda: evaluate(model, data.validation, args.val_batch_size))
    model.fit(
        (get_batch(data.training, indices) for indices in shard),  # mark: data
        steps_per_epoch=len(sampler),
        initial_epoch=run.epoch,
        epochs=args.epochs,
        callbacks=[callback],
        shuffle=False,
        verbose=0,
    )


def evaluate(model: keras.Model, split: Split, batch_size: int) -> dict:
    """Whatever metrics this returns are printed and logged. It has all those given to compile."""
    shard = val_shard(count_samples(split), batch_size)
    model.reset_metrics()
    if shard:
        batches = (get_batch(split, indices) for indices in shard)
        model.evaluate(batches, steps=len(shard), verbose=0)
    # Horovod: sum over the ranks, then divide. A mean of means is wrong if the shards differ.
    samples = sum(hvd.allgather_object(sum(map(len, shard)), name="samples"))
    return pooled_metrics(model, prefix="val_") | {"val_samples": samples}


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
