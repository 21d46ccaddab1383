"""Files of unequal length in Keras: agree on a step count, and pad the ranks that run out of data.

    python3 -m hvdbook run keras_uneven --no-cuda
    python3 -m hvdbook run keras_uneven --no-cuda -np 3 --file-sizes 4000 2001

The second command leaves one rank without a file. Expect about 90% on the shipped sample. The
pattern is in agree_on_steps and padded.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import gzip
import io
import json
import math
import os
import sys
import time
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ["KERAS_BACKEND"] = "tensorflow"  # override ~/.keras: Horovod needs TensorFlow
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices on every rank

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

if keras.__version__.startswith("2."):
    sys.exit(f"This needs Keras 3, and has found Keras {keras.__version__}.")


def main() -> None:
    args = parse_args()
    start(args.no_cuda)
    folder = open_folder(args.output_dir)
    paths = write_files(folder / "files", args.file_sizes)
    model = build_model()
    optimizer = DistributedSGD(args.lr * hvd.size(), momentum=0.9)
    # This loss divides by the batch size, padding included, so all samples have the same weight.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # XLA cannot compile Horovod's ops
    hvd.broadcast_variables([variable.value for variable in model.weights], root_rank=0)

    steps, samples = agree_on_steps(paths, args.batch_size)
    for epoch in range(args.epochs):
        batches = padded(read_batches(paths, args.batch_size, epoch), steps, args.batch_size)
        history = model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0).history
        total_loss = history["loss"][0] * steps * args.batch_size
        losses = hvd.allgather_object(total_loss, name="loss")
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "samples": samples}
            metrics["train_loss"] = sum(losses) / samples
            log_epoch(folder, metrics | score(model))
            save_model(model, folder / MODEL)
    check_replicas(weight.numpy() for weight in model.trainable_weights)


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


class DistributedSGD(keras.optimizers.SGD):
    """SGD that averages over the ranks, which stock Horovod's optimizer fails to do in Keras 3."""

    def apply(self, grads: list, trainable_variables: list | None = None) -> None:
        super().apply(mean_gradients(grads, hvd.Compression.none), trainable_variables)


def write_files(folder: Path, sizes: list[int]) -> list[Path]:
    """Split the sample into files, and return this rank's. With real data, just list your files."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = load_digits("train")
    paths = []
    for number in range(hvd.rank(), len(sizes), hvd.size()):  # Horovod: one rank per file
        first = sum(sizes[:number])
        part = slice(first, first + sizes[number])
        path = folder / f"part-{number}.npz"
        np.savez(path, images=images[part], labels=labels[part])
        paths.append(path)
    return paths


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


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--file-sizes", type=int, nargs="+", default=[900, 2600, 1500, 1001], help="in samples")
    add("--output-dir", type=Path, default=run, help="folder for data files, metrics and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr")
    if min(args.file_sizes) < 0 or not 0 < sum(args.file_sizes) <= 6001:
        parser.error("--file-sizes must not be negative, and must add up to 1 to 6001 samples")
    require_new_folder(parser, args, MODEL, "files")
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it
MODEL = "model.weights.h5"


def new_run_folder() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"runs/{Path(__file__).stem}-{now}-{os.getpid()}"


def require_positive(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")


def cpu_quota() -> float:
    """The CPU limit in cores, as `docker run --cpus` sets it, here or in any parent cgroup."""
    ours = Path(Path("/proc/self/cgroup").read_text().rpartition(":/")[2].strip())
    quotas = []
    for group in [ours, *ours.parents]:
        with contextlib.suppress(OSError, ValueError):  # the file says "max" if there is no limit
            quota, period = Path("/sys/fs/cgroup", group, "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
    return min(quotas, default=math.inf)


def share_of_cores(local_ranks: int) -> int:
    """Divide the host's cores among its ranks. A rank that is bound to cores gets at most those."""
    share = int(min(os.cpu_count() or 1, cpu_quota())) // local_ranks
    allowed = len(os.sched_getaffinity(0))
    return max(min(share, allowed), 1)


def thread_count(local_ranks: int) -> int:
    chosen = os.getenv("OMP_NUM_THREADS", "").partition(",")[0]
    return int(chosen) if chosen else share_of_cores(local_ranks)


def choose_gpu(gpus: int, local_rank: int) -> int | None:
    """This rank's GPU. A scheduler may show each rank only one GPU, which is then number 0."""
    return local_rank % gpus if gpus else None


def on_rank_0(name: str, path: Path, task: Callable[[], Any], advice: str = "") -> Any:
    """Horovod: run the task on rank 0, and send its result or its error to all ranks.

    Each call needs its own `name`.
    """
    result = None
    message = ""
    if hvd.rank() == 0:
        try:
            result = task()
        except SystemExit as stop:
            message = str(stop)
        except Exception as error:  # a corrupt file can raise any exception
            message = f"Cannot use {path}: {str(error).rstrip('.')}. {advice}".strip()
    result, message = hvd.broadcast_object((result, message), root_rank=0, name=name)
    if message:
        sys.exit(message)
    return result


def check_launch(gpu: int | None) -> None:
    check_size()
    placement = (os.uname().nodename, None if gpu is None else gpu_uuid(gpu))
    check_gpus(hvd.allgather_object(placement))


def gpu_uuid(gpu: int) -> str:
    """Identify a GPU by its UUID. Its index depends on which GPUs the rank can see."""
    driver = ctypes.CDLL("libcuda.so.1")
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)  # v2 supports MIG
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    error = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), gpu)
    error = error or get_uuid(uuid, device)
    if error:
        sys.exit(f"NVIDIA's driver gives error {error} for GPU {gpu}. Check it, or pass --no-cuda.")
    return uuid.raw.hex()


def check_size() -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and hvd.size() == 1:
        sys.exit(f"{started} processes were started, but Horovod sees 1. Launch with horovodrun.")


def check_gpus(seats: list[tuple]) -> None:
    """Exit if ranks share a GPU. `seats` has each rank's host and GPU (None on the CPU)."""
    for placement in seats:
        host, *_, gpu = placement
        if gpu is not None and seats.count(placement) > 1:
            sys.exit(f"{host} has more ranks than GPUs. Lower -np, or pass --no-cuda.")


def check_no_nan(weights: Iterable[np.ndarray]) -> None:
    """On the CPU, ReLU may turn NaN into 0, so a model that has diverged can have a finite loss."""
    if any(np.isnan(array).any() for array in weights):
        sys.exit("The weights contain NaN, so they were not saved. Lower --lr.")


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    compare_weights(weights)


def compare_weights(weights: Iterable[np.ndarray]) -> None:
    checksum = 0
    for array in weights:
        checksum = zlib.crc32(array.tobytes(), checksum)
    checksums = hvd.allgather_object(checksum)
    if len(set(checksums)) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")


def lock_folder(folder: Path) -> None:
    """Keep other jobs out. The lock is freed when this process ends, even if it is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / "metrics.jsonl"
    held = vars(sys).setdefault("locked_metrics", {})  # a notebook may run this file twice
    if path in held:
        held[path].close()
    file = path.open("ab")
    held[path] = file
    atexit.register(file.close)  # if left open, the file would crash Python 3.9 at exit
    os.register_at_fork(after_in_child=file.close)  # or a forked worker could keep the lock
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another job is writing to {folder}. Wait for it, or change --output-dir.")
    except OSError as error:  # some cluster file systems have no locks
        print(f"Cannot lock {folder} ({error.strerror}). Start no other job there.", flush=True)


def has_epochs(folder: Path) -> bool:
    """Whether metrics.jsonl holds anything but the lines that --evaluate writes."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    return not all(line.startswith(b'{"val_loss"') and line.endswith(b"\n") for line in lines)


def append_metrics(folder: Path, metrics: dict) -> bool:
    """Append a line to metrics.jsonl unless it is already there. Return whether it was new."""
    path = folder / "metrics.jsonl"
    line = json.dumps(metrics).encode() + b"\n"
    text = path.read_bytes() if path.exists() else b""
    whole_lines = text[: text.rfind(b"\n") + 1]  # a kill may have truncated the last line
    is_new = line not in whole_lines.splitlines(keepends=True)
    try:
        with path.open("ab") as file:
            file.truncate(len(whole_lines))
            if is_new:
                file.write(line)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, len(whole_lines))
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Its earlier lines are kept.")
    return is_new


def write_safely(path: Path, write: Callable[[Path], object], checksum: bool = False) -> None:
    """Write a temporary file, then rename it, so a crash or a kill leaves the old file intact."""
    draft = path.with_name(f"partial-{path.name}")
    try:
        write(draft)
        with draft.open("ab") as file:
            if checksum:
                file.write(checksum_line(draft, draft.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception as error:  # each framework raises a different error when the disk is full
        with contextlib.suppress(OSError):
            draft.unlink()
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Any earlier one is kept.")


def first_cause(error: BaseException) -> str:
    """The original error, in one line. Frameworks often raise a second one on closing the file."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error).strip().rpartition("\n")[2]


def checksum_line(path: Path, length: int) -> bytes:
    """The checksum line for the first `length` bytes of the file."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, 2**20):
            block = file.read(min(2**20, length - start))
            checksum = zlib.crc32(block, checksum)
    return CHECKSUM_LINE % checksum


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def find_sample() -> Path:
    """Find the shipped MNIST sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/mnist-sample").is_dir():
            return folder / "data/mnist-sample"
    return Path("data/mnist-sample")


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        print(in_words(metrics), flush=True)


def mean_gradients(gradients: list, compression: Any) -> list:
    """Average the gradients in one allreduce. The gradient of an unused weight stays None."""
    present = [gradient for gradient in gradients if gradient is not None]
    means = iter(hvd.grouped_allreduce(present, compression=compression))  # mark: allreduce
    return [None if gradient is None else next(means) for gradient in gradients]


def pin_device(no_cuda: bool) -> int | None:
    """Make only this rank's GPU visible to TensorFlow. Return its index, or None for the CPU."""
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    gpu = choose_gpu(len(gpus), hvd.local_rank())
    if gpu is None:
        tf.config.set_visible_devices([], "GPU")
    else:
        tf.config.set_visible_devices(gpus[gpu], "GPU")
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    return gpu


class WeightsInMemory(io.BytesIO):
    """An in-memory weights file. HDF5 prints tracebacks and may crash if it meets a full disk."""

    def __init__(self, model: keras.Model):
        model.save_weights(self)

    def __str__(self) -> str:
        return "memory.weights.h5"  # Keras picks the format from the file name


def load_digits(split: str) -> Split:
    """Flattened images scaled to [0, 1], and their labels. `split` is "train" or "t10k"."""
    folder = find_sample()
    try:
        images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        digits = np.frombuffer(labels, np.uint8, offset=8)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot read {folder}: {error}. `hvdbook new` copies a recipe with its data.")
    return Split(pixels / np.float32(255), digits.astype(np.int64))


def files_in_the_way(folder: Path, *outputs: str) -> str:
    """The names of the files that a new run would spoil. `outputs` are names or patterns."""
    names = [path.name for pattern in outputs for path in sorted(folder.glob(pattern))]
    if has_epochs(folder):
        names.append("metrics.jsonl")
    return ", ".join(names)


def require_new_folder(parser: ArgumentParser, args: Namespace, *outputs: str) -> None:
    """`outputs` names the files that this script writes. If you add a file, add its name."""
    names = files_in_the_way(args.output_dir, *outputs)
    if names:
        parser.error(f"{args.output_dir} holds a run already ({names}). Change --output-dir.")


def open_folder(folder: Path) -> Path:
    """Rank 0 creates and locks its folder. All ranks get that path, as their defaults differ."""

    def lock() -> Path:
        lock_folder(folder)
        return folder

    return on_rank_0("folder", folder, lock, advice="Check --output-dir.")


def in_words(metrics: dict) -> str:
    return "  ".join(f"{name} {round(value, 4)}" for name, value in metrics.items())


def start(no_cuda: bool, guard: Callable[[int | None], None] = check_launch) -> None:
    """Initialise Horovod, divide the host's cores among its ranks, and pin the device."""
    hvd.init()
    threads = thread_count(hvd.local_size())
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    gpu = pin_device(no_cuda)
    with tf.device("CPU"):  # on a shared GPU, NCCL would fail before the check could explain
        guard(gpu)  # exits if the ranks are not connected, or share a GPU
    keras.utils.set_random_seed(hvd.rank())  # ranks start different, until the broadcast


def score(model: keras.Model) -> dict:
    """Evaluate on the whole validation set, which is small. The MNIST scripts shard it."""
    images, labels = load_digits("t10k")
    logits = model(images).numpy()
    accuracy = (logits.argmax(1) == labels).mean()
    return {"val_loss": float(model.loss(labels, logits)), "val_accuracy": float(accuracy)}


def save_model(model: keras.Model, path: Path) -> None:
    check_no_nan(weight.numpy() for weight in model.trainable_weights)
    weights = WeightsInMemory(model)
    write_safely(path, lambda draft: draft.write_bytes(weights.getbuffer()))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
