"""A gradient tape loop on Keras 3, with early stopping that the ranks decide together.

    hvdbook run keras_custom_loop --no-cuda
    hvdbook run keras_custom_loop --no-cuda -np 3 --patience 1

Expect it to stop before epoch 40, at about 92% on the shipped sample. The pattern is in make_step
and train.
"""

from __future__ import annotations

import gzip
import json
import math
import os
import sys
import time
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever ~/.keras says: Horovod's ops are TensorFlow's
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # or every rank prints TensorFlow's notices

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

if int(keras.__version__.split(".")[0]) < 3:
    sys.exit(f"This needs Keras 3, and has found Keras {keras.__version__}.")

Split = tuple[np.ndarray, np.ndarray]  # images and labels
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)


def make_step(model: keras.Model, optimizer: keras.Optimizer) -> Callable:
    # Horovod: a stock tape wants TensorFlow's variables, which Keras 3 keeps in .value.
    weights = [variable.value for variable in model.trainable_variables]

    @tf.function  # without jit_compile: XLA cannot compile Horovod's ops
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(cross_entropy(labels, model(images, training=True)))
            loss += sum(model.losses)  # of regularizers, which fit would add
        # Horovod: this tape averages the gradients, so the optimizer is a plain one.
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, weights)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    return step


def train(model: keras.Model, step: Callable, args: Namespace) -> None:
    (images, labels), validation = load_digits("train"), load_digits("t10k")
    best_loss, best_epoch, best_weights = math.inf, 0, model.get_weights()
    for epoch in range(1, args.epochs + 1):
        batches = shard(len(labels), args.batch_size, epoch - 1)
        loss = np.mean([step(images[batch], labels[batch]) for batch in batches])

        # Horovod: decide on sums that all ranks share. One that stopped on its own loss would
        # leave the others waiting in their next step.
        sums = tf.constant([loss, *evaluate(model, *validation)], tf.float64)
        loss, val_loss, right, count = hvd.allreduce(sums, op=hvd.Sum).numpy().tolist()
        if val_loss < best_loss:
            best_loss, best_epoch, best_weights = val_loss, epoch, model.get_weights()
        if hvd.rank() == 0:
            metrics = {"epoch": epoch, "world_size": hvd.size(), "train_loss": loss / hvd.size()}
            metrics |= {"val_loss": val_loss / count, "val_accuracy": right / count}
            log_epoch(args.output_dir, metrics)
        if epoch - best_epoch >= args.patience:
            break

    model.set_weights(best_weights)
    if hvd.rank() == 0:
        model.save_weights(args.output_dir / "model.weights.h5")
        print(f"Stopped after epoch {epoch}, and saved the weights of epoch {best_epoch}.")


def evaluate(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> list[float]:
    """This rank's sums: loss, right answers, samples. The ranks take samples in turn."""
    images, labels = (array[hvd.rank() :: hvd.size()] for array in (images, labels))
    logits = model(images).numpy()
    return [np.sum(cross_entropy(labels, logits)), np.sum(logits.argmax(1) == labels), len(labels)]


def main() -> None:
    args = parse_args()
    start(args.no_cuda)
    model = build_model()
    optimizer = keras.optimizers.SGD(args.lr * hvd.size(), momentum=0.9)
    optimizer.build(model.trainable_variables)  # so that its state is there before the first step
    variables = [variable.value for variable in model.weights + optimizer.variables]
    hvd.broadcast_variables(variables, root_rank=0)
    train(model, make_step(model, optimizer), args)
    check_replicas(weight.numpy() for weight in model.trainable_weights)


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--patience", type=int, default=3, help="epochs without a lower validation loss to bear")
    add("--output-dir", type=Path, default=run, help="for metrics.jsonl and the model")
    add("--epochs", type=int, default=40, help="at most")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.05, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr", "patience"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if (args.output_dir / "metrics.jsonl").exists():
        parser.error(f"{args.output_dir} holds a run already. Change --output-dir.")
    return args


# ---- The same in the other recipes ----
def start(no_cuda: bool) -> None:
    """Init, share the host's cores, and pin the device."""
    hvd.init()
    counts = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    if hvd.size() == 1 and any(int(os.getenv(name) or 1) > 1 for name in counts):
        sys.exit("Several processes were started, but Horovod sees 1. Launch with horovodrun.")
    share = min((os.cpu_count() or 1) // hvd.local_size(), len(os.sched_getaffinity(0)))
    threads = int(os.getenv("OMP_NUM_THREADS", "").partition(",")[0] or max(share, 1))
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    tf.config.set_visible_devices(gpus and gpus[hvd.local_rank() % len(gpus)], "GPU")
    keras.utils.set_random_seed(hvd.rank())  # so that it takes the broadcast to make ranks equal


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


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, a row a step."""
    if not (steps := count // (whole := hvd.size() * batch_size)):
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    return order[: steps * whole].reshape(steps, hvd.size(), batch_size)[:, hvd.rank()]


def build_model() -> keras.Model:
    layers = keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)
    return keras.Sequential([keras.Input((784,)), *layers])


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
