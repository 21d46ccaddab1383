"""Files of unequal length in Keras: agree on the steps, and let a rank that has run out add zeros.

    hvdbook run keras_uneven --no-cuda
    hvdbook run keras_uneven --no-cuda -np 3 --file-sizes 4000 2001  # a rank without a file

Expect about 90% on the shipped sample. The pattern is in agree_on_steps and padded.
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
from collections.abc import Iterable, Iterator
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


def agree_on_steps(paths: list[Path], batch_size: int) -> tuple[int, int]:
    """The steps an epoch of the rank with the most, and the samples of all ranks."""
    sizes = []
    for path in paths:
        with np.load(path) as file:
            sizes.append(len(file["labels"]))  # the images stay on disk
    mine = sum(math.ceil(size / batch_size) for size in sizes), sum(sizes)
    steps, samples = zip(*hvd.allgather_object(mine, name="counts"))
    return max(steps), sum(samples)


def padded(batches: Iterator[Split], steps: int, batch_size: int) -> Iterator[tuple]:
    """Exactly so many full batches, with a weight for each sample: 1, or 0 for padding."""
    nothing = np.zeros((0, 784), np.float32), np.zeros(0, np.int64)
    for _ in range(steps):
        # Horovod: a rank that has run out still takes the step, and adds a gradient of zeros.
        images, labels = next(batches, nothing)
        weights, gap = np.ones(len(labels), np.float32), (0, batch_size - len(labels))
        yield np.pad(images, [gap, (0, 0)]), np.pad(labels, gap), np.pad(weights, gap)


def main() -> None:
    args = parse_args()
    start(args.no_cuda)
    folder = hvd.broadcast_object(args.output_dir, name="folder")  # its default differs by rank
    paths = write_files(folder / "files", args.file_sizes)
    model = build_model()
    optimizer = DistributedSGD(args.lr * hvd.size(), momentum=0.9)
    # This loss divides by the batch's length, padding included, so every sample weighs the same.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # XLA cannot compile Horovod's ops
    hvd.broadcast_variables([variable.value for variable in model.weights], root_rank=0)

    steps, samples = agree_on_steps(paths, args.batch_size)
    for epoch in range(args.epochs):
        batches = padded(read_batches(paths, args.batch_size, epoch), steps, args.batch_size)
        history = model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0).history
        losses = hvd.allgather_object(history["loss"][0] * steps * args.batch_size, name="loss")
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "samples": samples}
            log_epoch(folder, metrics | {"train_loss": sum(losses) / samples} | score(model))
            model.save_weights(folder / "model.weights.h5")
    check_replicas(weight.numpy() for weight in model.trainable_weights)


class DistributedSGD(keras.optimizers.SGD):
    """Under Keras 3, a stock hvd.DistributedOptimizer averages nothing. This does."""

    def apply(self, grads: list, trainable_variables: list | None = None) -> None:
        means = iter(hvd.grouped_allreduce([grad for grad in grads if grad is not None]))
        super().apply([g if g is None else next(means) for g in grads], trainable_variables)


def score(model: keras.Model) -> dict:
    """On all the validation data, as the sample is small. The skeletons share it out."""
    images, labels = load_digits("t10k")
    logits = model(images).numpy()
    accuracy = float((logits.argmax(1) == labels).mean())
    return {"val_loss": float(model.loss(labels, logits)), "val_accuracy": accuracy}


def write_files(folder: Path, sizes: list[int]) -> list[Path]:
    """This rank's files. They are cut from the sample here; yours exist, and you list them."""
    folder.mkdir(parents=True, exist_ok=True)
    (images, labels), ends = load_digits("train"), np.cumsum(sizes)
    paths = [folder / f"part-{number}.npz" for number in range(len(sizes))]
    mine = slice(hvd.rank(), None, hvd.size())  # Horovod: each file goes to one rank
    for path, end, size in list(zip(paths, ends, sizes))[mine]:
        np.savez(path, images=images[end - size : end], labels=labels[end - size : end])
    return paths[mine]


def read_batches(paths: list[Path], batch_size: int, epoch: int) -> Iterator[Split]:
    """One file is read at a time, when its turn comes. Its last batch may be short."""
    random = np.random.default_rng([epoch, hvd.rank()])
    for number in random.permutation(len(paths)):
        with np.load(paths[number]) as file:
            images, labels = file["images"], file["labels"]
        order = random.permutation(len(labels))
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            yield images[batch], labels[batch]


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--file-sizes", type=int, nargs="+", default=[900, 2600, 1500, 1001], help="in samples")
    add("--output-dir", type=Path, default=run, help="for the files, metrics.jsonl and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if min(args.file_sizes) < 0 or not 0 < sum(args.file_sizes) <= 6001:
        parser.error("--file-sizes must not be negative, and must add up to 1 to 6001 samples")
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
