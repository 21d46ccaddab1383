"""A gradient tape loop on Keras 3, with early stopping that the ranks decide together.

    python3 -m hvdbook run keras_custom_loop --no-cuda
    python3 -m hvdbook run keras_custom_loop --no-cuda -np 3 --patience 1

Expect it to stop before epoch 40, at about 92% on the shipped sample. The pattern is in make_step
and train.
"""

from __future__ import annotations

import math
import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"  # override ~/.keras: Horovod needs TensorFlow
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices on every rank

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from hvd_utils import flags, guards, recipes
from hvd_utils.keras.recipes import MODEL, pin_device, save_weights
from hvd_utils.keras.training import weights_of

cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    args.output_dir = recipes.open_folder(args.output_dir)
    keras.utils.set_random_seed(hvd.rank())
    model = build_model()

    # Horovod 3/5: scale the learning rate.
    optimizer = keras.optimizers.SGD(args.lr * hvd.size(), momentum=0.9)
    optimizer.build(model.trainable_variables)  # create its state before the first step
    # Horovod 5/5: broadcast.
    variables = [variable.value for variable in model.weights + optimizer.variables]
    hvd.broadcast_variables(variables, root_rank=0)

    train(model, make_step(model, optimizer), args)
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


# ---- Data ----
def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


# ---- Training ----
def make_step(model: keras.Model, optimizer: keras.Optimizer) -> Callable:
    # Horovod: stock Horovod's tape needs TensorFlow variables, which Keras 3 keeps in .value.
    weights = [variable.value for variable in model.trainable_variables]

    @tf.function  # without jit_compile: XLA cannot compile Horovod's ops
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(cross_entropy(labels, model(images, training=True)))
            loss += sum(model.losses)  # regularisation losses, which fit() would add
        # Horovod 4/5: average gradients. This tape does it, so the optimizer is a plain one.
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, weights)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    return step


def train(model: keras.Model, step: Callable, args: Namespace) -> None:
    images, labels = recipes.load_digits("train")
    validation = recipes.load_digits("t10k")
    best_loss = math.inf
    best_epoch = 0
    best_weights = model.get_weights()
    for epoch in range(1, args.epochs + 1):
        batches = shard(len(labels), args.batch_size, epoch - 1)
        loss = np.mean([step(images[batch], labels[batch]) for batch in batches])

        # Horovod: decide on sums that all ranks share. A rank that stopped on its own loss would
        # leave the others deadlocked in their next step.
        sums = tf.constant([loss, *evaluate(model, *validation)], tf.float64)
        loss, val_loss, correct, samples = hvd.allreduce(sums, op=hvd.Sum).numpy().tolist()
        if val_loss < best_loss:
            best_loss = val_loss
            best_epoch = epoch
            best_weights = model.get_weights()
        if hvd.rank() == 0:
            metrics = {"epoch": epoch, "world_size": hvd.size(), "train_loss": loss / hvd.size()}
            metrics |= {"val_loss": val_loss / samples, "val_accuracy": correct / samples}
            recipes.log_epoch(args.output_dir, metrics)
        if epoch - best_epoch >= args.patience:
            break

    model.set_weights(best_weights)
    if hvd.rank() == 0:
        save_weights(model, args.output_dir / MODEL)
        print(f"Stopped after epoch {epoch}, and saved the weights of epoch {best_epoch}.")


def evaluate(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> list[float]:
    """This rank's total loss, number of correct predictions, and number of samples."""
    mine = slice(hvd.rank(), None, hvd.size())  # Horovod: the ranks take samples in turn
    targets = labels[mine]
    logits = model(images[mine]).numpy()
    loss = np.sum(cross_entropy(targets, logits))
    correct = np.sum(logits.argmax(1) == targets)
    return [loss, correct, len(targets)]


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--patience", type=int, default=3, help="stop after this many epochs without improvement")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=40, help="maximum number of epochs")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.05, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "patience")
    recipes.require_new_folder(parser, args, MODEL)
    return args


if __name__ == "__main__":
    main()
