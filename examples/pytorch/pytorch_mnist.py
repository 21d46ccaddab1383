"""MNIST in PyTorch: a whole data-parallel training script, in five lessons.

    hvdbook run pytorch_mnist --no-cuda                  # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python pytorch_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% on the shipped sample, and over 98% after two epochs of the full MNIST.
Start with main, which holds the five lessons. Then make the model and the data your own.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gzip
import json
import math
import os
import pickle
import random
import struct
import sys
import time
import warnings
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Each process runs this whole file, and learns here which rank it is.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    if gpu is not None:
        torch.cuda.set_device(gpu)
    threads = thread_count(hvd.local_size())
    torch.set_num_threads(threads)
    check_launch(gpu)  # stops ranks that are each alone, or that share a GPU

    data = load_mnist(args.data_dir)
    log_start(args, data, gpu, threads)
    torch.manual_seed(args.seed + hvd.rank())
    model = build_model().to("cpu" if gpu is None else "cuda")
    check_data(data, count_classes(model, data))

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps an epoch, so each
    # step must be N times as long. Early training cannot bear that, hence the warm-up.
    peak = args.lr * hvd.size()  # mark: scaling
    schedule = partial(learning_rate, args.lr, peak, args.warmup_epochs)
    optimizer = build_optimizer(model, peak, args)

    # Horovod 4/5: average gradients. Every rank then takes the step of one global batch.
    # groups=1 sends them in one allreduce. Drop it if any are sparse, or if ranks skip layers.
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    # mark: averaging
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, groups=1)

    # For each step, `rates` scales the optimizer's own rates by schedule / peak.
    scheduler = build_scheduler(optimizer, data, args)
    rates = Rates(optimizer, peak, scheduler)

    # With --resume, rank 0 reads the checkpoint. It keeps the weights, and sends all the rest.
    saved = open_run(args.output_dir, args.resume, partial(load_checkpoint, model))
    rates.load_state_dict(saved.get("rates"))
    restore_optimizer(optimizer, saved.get("optimizer"))

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)  # mark: broadcast

    train(model, optimizer, schedule, data, saved["metrics"], args, rates)
    check_replicas(weight.detach().cpu().numpy() for weight in model.parameters())


# ---- Model ----
CLASSES = 10


# mark: model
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
    """Any optimizer will do, with a rate for each group too. The warm-up rises to these rates."""
    return SGD(model.parameters(), lr=lr, momentum=args.momentum)


def build_scheduler(optimizer: Optimizer, data: Data, args: Namespace) -> LRScheduler | None:
    """Return one here, such as StepLR or ReduceLROnPlateau. It steps after each epoch."""
    return None


# ---- Data ----
class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load_mnist(folder: Path) -> Data:
    """For training and for validation. Every rank must get the same samples in the same order."""
    training = read_split(folder, "train")
    validation = read_split(folder, "t10k")
    mean = training.images.mean()
    deviation = training.images.std()
    return [
        Split((training.images - mean) / deviation, training.labels),
        Split((validation.images - mean) / deviation, validation.labels),
    ]


def shard(count: int, batch_size: int, seed: int, epoch: int, rank: int, size: int) -> np.ndarray:
    """The indices of one rank's samples in one epoch, with a row for each step."""
    steps = count // (size * batch_size)
    if steps == 0:
        sys.exit(f"{size} x {batch_size} is more than all {count} samples. Lower --batch-size.")
    # Horovod: all ranks shuffle alike, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    global_batches = order[: steps * size * batch_size].reshape(steps, size, batch_size)
    return global_batches[:, rank]  # mark: sharding


def load_batch(split: tuple, indices: np.ndarray | slice, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(array[indices]).to(device) for array in split]


# ---- Training ----
def learning_rate(start: float, peak: float, warmup_epochs: float, epoch: float) -> float:
    """The rate rises from `start` to `peak` over the warm-up, and then stays."""
    if epoch < warmup_epochs:
        return start + (peak - start) * epoch / warmup_epochs
    return peak


def train(
    model: nn.Module,
    optimizer: Optimizer,
    lr: Schedule,
    data: Data,
    last: dict,
    args: Namespace,
    rates: Rates | None = None,
) -> None:
    """Train on from the epoch whose metrics are `last`. `lr` is main's schedule."""
    rates = rates or Rates(optimizer)
    device = next(model.parameters()).device
    training, validation = data
    _, labels = training
    for epoch in range(last["epoch"], args.epochs):
        seed_epoch(args.seed, epoch)
        batches = shard(len(labels), args.batch_size, args.seed, epoch, hvd.rank(), hvd.size())
        started = time.perf_counter()  # mark: epoch
        total_loss = torch.zeros((), device=device)
        model.train()
        for step, batch in enumerate(batches):
            inputs, targets = load_batch(training, batch, device)  # mark: data
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), targets)
            loss.backward()
            with averaged_gradients(optimizer):
                # Clip the gradients here, such as with nn.utils.clip_grad_norm_.
                rates.apply(lr(epoch + step / len(batches)))  # mark: rate
                optimizer.step()
            total_loss += loss.detach()
            if (step + 1) % args.log_interval == 0:
                log_step(epoch, step + 1, len(batches), total_loss.item() / (step + 1))
        mean_loss = total_loss.item() / len(batches)
        seconds = time.perf_counter() - started

        average_statistics(model)  # mark: statistics
        scores = evaluate(model, *validation, args.val_batch_size)
        last = summarise(last, batches, seconds, rates.used, mean_loss, scores)
        last |= rates.group_metrics()
        rates.step_scheduler(last["val_loss"])
        save = partial(save_checkpoint, args.output_dir, model, optimizer, last, rates)
        record_epoch(args.output_dir, last, save)


# mark: untimed
@torch.no_grad()
def evaluate(model: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int) -> np.ndarray:
    """This rank's sums: loss, right answers, samples."""
    model.eval()
    device = next(model.parameters()).device
    sums = np.zeros(3)
    # Horovod: the ranks take batches in turn, so each sample counts once, and none is padding.
    for start in range(hvd.rank() * batch, len(labels), hvd.size() * batch):
        inputs, targets = load_batch((images, labels), slice(start, start + batch), device)
        logits = model(inputs)
        loss = cross_entropy(logits, targets, reduction="sum")
        correct = (logits.argmax(1) == targets).sum()
        sums += [loss.item(), correct.item(), len(targets)]
    return sums


def summarise(
    last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float, scores: np.ndarray
) -> dict:
    """The metrics of the epoch after `last`, over all ranks."""
    # Horovod: add up first, then divide. A mean of means is wrong when the shares are uneven.
    train_loss, val_loss, correct, samples = sum_over_ranks(np.array([loss, *scores]))
    check_finite(train_loss + val_loss)
    return {
        "epoch": last["epoch"] + 1,
        "step": last["step"] + len(batches),
        "world_size": hvd.size(),
        "lr": float(f"{lr:.7g}"),
        "train_loss": train_loss / hvd.size(),
        "val_loss": val_loss / samples,
        "val_accuracy": correct / samples,
        "val_samples": int(samples),
        "images_per_second": round(batches.size * hvd.size() / seconds, 1),
    }


# ---- Flags ----
def parse_args() -> Namespace:
    sample = find_sample()
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data-dir", type=Path, default=sample, help="MNIST, or a look-alike, as IDX files")
    add("--output-dir", type=Path, default=run, help="for the checkpoint and metrics.jsonl")
    add("--resume", action="store_true", help="go on from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=6, help="in all, with those before a resume")
    add("--batch-size", type=int, default=64, help="per process")
    add("--val-batch-size", "--test-batch-size", type=int, default=256, help="per process")
    add("--lr", "--base-lr", type=float, default=0.01, help="learning rate for one process")
    add("--warmup-epochs", type=float, default=1, help="to rise from lr to lr x processes")
    add("--momentum", type=float, default=0.9, help="of SGD")
    add("--seed", type=int, default=42, help="for the weights and the order of the data")
    add("--log-interval", type=int, default=20, help="steps between reports of progress")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    check_common_flags(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

Schedule = Callable[[float], float]  # from epochs done to learning rate
LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # of the checkpoint. Format 1 has no checksum and no rates, and still opens
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # follows the framework's own file, whose readers ignore it
Data = list[Split]  # for training, and for validation
MAX_SAMPLES = 1_000_000
QMNIST_ADVICE = (
    "QMNIST keeps its labels in a table, which this script does not read. "
    "Change load_mnist to take the table's first column, or use MNIST."
)
EMNIST_ADVICE = (
    "To train on EMNIST, copy the four files of one of its sets, such as digits, to a folder. "
    "Name them train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, and likewise with t10k "
    "for the test files."
)
CHECKPOINT = "checkpoint.pt"


def new_run_folder() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"runs/{Path(__file__).stem}-{now}-{os.getpid()}"


def require_positive(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")


def require_not_negative(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) >= 0:
            parser.error(f"--{name.replace('_', '-')} must be at least 0")


def check_common_flags(parser: ArgumentParser, args: Namespace) -> None:
    require_positive(parser, args, "epochs", "batch_size", "val_batch_size", "log_interval", "lr")
    require_not_negative(parser, args, "warmup_epochs", "momentum", "seed")
    if args.momentum >= 1:
        parser.error("--momentum must be below 1")
    if args.seed >= 2**31:
        parser.error("--seed must be below 2**31")


def thread_count(local_ranks: int) -> int:
    """Ranks on one host share its cores. A rank that is bound to some already has its share."""
    chosen = os.getenv("OMP_NUM_THREADS", "").partition(",")[0]
    if chosen:
        return int(chosen)
    share = (os.cpu_count() or 1) // local_ranks
    allowed = len(os.sched_getaffinity(0))
    return max(min(share, allowed), 1)


def choose_gpu(gpus: int, local_rank: int) -> int | None:
    """A scheduler may show each rank only its own GPU, which is then number 0 for all."""
    return local_rank % gpus if gpus else None


def rank_seed(seed: int, epoch: int) -> int:
    """For dropout and the like: another on each rank, and the same after a resume."""
    rng = np.random.default_rng([seed, epoch, hvd.rank(), 2])
    return int(rng.integers(2**31))


def on_rank_0(name: str, path: Path, task: Callable[[], Any], advice: str = "") -> Any:
    """Horovod: one rank does the task, and all get its result or its error. Use a name once."""
    result = None
    message = ""
    if hvd.rank() == 0:
        try:
            result = task()
        except SystemExit as stop:
            message = str(stop)
        except Exception as error:  # a damaged file can raise anything
            message = f"Cannot use {path}: {str(error).rstrip('.')}. {advice}".strip()
    result, message = hvd.broadcast_object((result, message), root_rank=0, name=name)
    if message:
        sys.exit(message)
    return result


def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: one rank speaks for all
        print(text + end, end="", flush=True)  # one write, as mpirun puts a tag before each


def log_devices(samples: str, gpu: int | None, threads: int, no_cuda: bool) -> None:
    device = "CPU" if gpu is None else "GPU"
    log(f"{samples}; {hvd.size()} rank(s) on {device}, {threads} thread(s) each")
    if gpu is None and not no_cuda:
        why = "no GPU was found" if hvd.cuda_built() else "Horovod was built without CUDA"
        log(f"Using the CPU: {why}.")


def log_step(epoch: int, step: int, steps: int, loss: float) -> None:
    check_finite(loss)
    line = f"epoch {epoch + 1}  step {step}/{steps}  loss {loss:.4f}"
    if sys.stderr.isatty() or os.getenv("TTY_INTERACTIVE") == "1":  # as `hvdbook run` sets it
        bar = "#" * (20 * step // steps)
        log(f"{line}  [{bar:20}]", end="\r")
    else:
        log(line)


def check_launch(gpu: int | None) -> None:
    check_size()
    host = os.uname().nodename
    shown = os.getenv("CUDA_VISIBLE_DEVICES")
    task = os.getenv("SLURM_LOCALID") if os.getenv("SLURM_GPUS_PER_TASK") else None
    seats = hvd.allgather_object((host, shown, task, gpu))
    check_gpus(seats)


def check_size() -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and hvd.size() == 1:
        sys.exit(f"{started} processes were started, but Horovod sees 1. Launch with horovodrun.")


def check_gpus(seats: list[tuple]) -> None:
    """A seat is a host, what a rank is shown there, and the GPU that it chose of those."""
    for seat in seats:
        host, *_, gpu = seat
        if gpu is not None and seats.count(seat) > 1:
            sys.exit(f"{host} has more ranks than GPUs. Lower -np, or pass --no-cuda.")


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        sys.exit(f"The loss is {loss} on rank {hvd.rank()}. Lower --lr, or raise --warmup-epochs.")


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    compare_weights(weights)
    log("All ranks ended with the same weights.")


def compare_weights(weights: Iterable[np.ndarray]) -> None:
    checksum = 0
    for array in weights:
        checksum = zlib.crc32(array.tobytes(), checksum)
    checksums = hvd.allgather_object(checksum)
    if len(set(checksums)) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")


# mark: untimed
def record_epoch(folder: Path, metrics: dict, save: Callable[[], None]) -> None:
    """Horovod: the ranks are equal, so rank 0 saves for all. If it cannot, all of them stop."""

    def write() -> None:
        save()
        log_epoch(folder, metrics)

    on_rank_0(f"epoch-{metrics['epoch']}", folder, write)


def lock_folder(folder: Path) -> None:
    """Keep other jobs out. The system frees the lock when this process ends, even by a kill."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / "metrics.jsonl"
    held = vars(sys).setdefault("locked_metrics", {})  # a notebook may run this file twice
    if path in held:
        held[path].close()
    file = path.open("ab")
    held[path] = file
    atexit.register(file.close)  # left open, it would crash Python 3.9 as that ends
    os.register_at_fork(after_in_child=file.close)  # or a loader's worker could hold it longer
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another job is writing to {folder}. Wait for it, or change --output-dir.")
    except OSError as error:  # some cluster file systems have no locks
        print(f"Cannot lock {folder} ({error.strerror}). Start no other job there.", flush=True)


def append_metrics(folder: Path, metrics: dict) -> bool:
    """Add a line to metrics.jsonl unless it is there. Returns whether it was new."""
    path = folder / "metrics.jsonl"
    line = json.dumps(metrics).encode() + b"\n"
    text = path.read_bytes() if path.exists() else b""
    whole_lines = text[: text.rfind(b"\n") + 1]  # a kill may have torn the last one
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
    """Write aside, then rename. After a kill or a failure, the old file is still whole."""
    draft = path.with_name(f"partial-{path.name}")
    try:
        write(draft)
        with draft.open("ab") as file:
            if checksum:
                file.write(checksum_line(draft, draft.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception as error:  # each framework has its own for a full disk
        with contextlib.suppress(OSError):
            draft.unlink()
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Any earlier one is kept.")


def first_cause(error: BaseException) -> str:
    """In one line. A framework often fails a second time as it closes the file."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error).strip().rpartition("\n")[2]


def checksum_line(path: Path, length: int) -> bytes:
    """For the first `length` bytes of the file."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, 2**20):
            block = file.read(min(2**20, length - start))
            checksum = zlib.crc32(block, checksum)
    return CHECKSUM_LINE % checksum


def stored_checksum(path: Path) -> bytes:
    """The line that ends the file, or nothing if it has none."""
    start = path.stat().st_size - len(CHECKSUM_LINE % 0)
    with path.open("rb") as file:
        file.seek(max(start, 0))
        line = file.read()
    return line if line.startswith(b"\ncrc32 ") else b""


def check_not_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("it is empty")
    if b"version https://git-lfs" in start:
        raise ValueError("it is only a Git LFS pointer. Run `git lfs pull` to get the file")


def check_file(path: Path) -> None:
    """Before a framework reads it, as they take some damage for data."""
    check_not_placeholder(path)
    stored = stored_checksum(path)
    if stored and stored != checksum_line(path, path.stat().st_size - len(stored)):
        raise ValueError("it is damaged, as its checksum does not match")


def check_format(saved: dict) -> dict:
    if saved.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(f"its format is {saved['format']}, and this script reads 1 and {FORMAT}")
    return saved


def check_same_optimizer(saved: str, ours: str) -> None:
    """Or one optimizer's state could be taken for another's."""
    if saved != ours:
        sys.exit(f"The checkpoint is of {saved}, which {ours} cannot resume. Change --output-dir.")


def check_resumable(path: Path, saved: dict) -> None:
    if "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


def find_sample() -> Path:
    """The shipped digits, beside this script or in a folder above it."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/mnist-sample").is_dir():
            return folder / "data/mnist-sample"
    return Path("data/mnist-sample")


def read_split(folder: Path, name: str) -> Split:
    images_path = find_idx(folder, f"{name}-images")
    labels_path = find_idx(folder, f"{name}-labels")
    images = read_idx(images_path, 28, 28)
    labels = read_idx(labels_path)
    if len(labels) != len(images):
        sys.exit(f"{labels_path} must hold one label for each image in {images_path}.")
    if labels.max() >= CLASSES:
        sys.exit(
            f"{labels_path} has labels up to {labels.max()}, and the model knows 0 to "
            f"{CLASSES - 1}. Set CLASSES to {int(labels.max()) + 1} in this script."
        )
    return Split(images.astype(np.float32), labels.astype(np.int64))


def find_idx(folder: Path, name: str) -> Path:
    """Either spelling, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
    names = [f"{name}[-.]idx[13]-ubyte", f"{name}[-.]idx[13]-ubyte.gz"]
    found = find_files(folder, names)
    homes = sorted({str(path.parent) for path in found})
    if len(homes) > 1:
        sys.exit(f"{name} is in {' and in '.join(homes)}. Give one of them as --data-dir.")
    if found:
        return found[0]
    advice = "Check --data-dir, or run `hvdbook data mnist`."
    if find_files(folder, ["qmnist-*", "*-labels-idx2-int*"]):
        advice = QMNIST_ADVICE
    elif find_files(folder, ["emnist-*"]):
        advice = EMNIST_ADVICE
    sys.exit(f"No {name} IDX file in {folder}. {advice}")


def find_files(folder: Path, patterns: list[str]) -> list[Path]:
    """Those in the folder itself or, if there are none, those up to two folders down."""

    def matches(place: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(place + pattern)]
        return [path for path in paths if path.is_file()]

    return matches("") or matches("*/") + matches("*/*/")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    """The file's samples, which must each have this shape."""
    try:
        check_not_placeholder(path)
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header_words = 2 + len(shape)  # a type code, the count, and each side
            code, count, *sides = struct.unpack(f">{header_words}I", file.read(4 * header_words))
            if code == 0xC02:  # rows of 32-bit integers
                sys.exit(f"{path} is QMNIST's. {QMNIST_ADVICE}")
            if code != 0x801 + len(shape) or tuple(sides) != shape:
                raise ValueError(f"not an IDX file of {'28 x 28 images' if shape else 'labels'}")
            if not 0 < count <= MAX_SAMPLES:
                raise ValueError(f"it claims {count} samples, and the limit is 1 to {MAX_SAMPLES}")
            length = count * math.prod(shape)
            content = file.read(length + 1)
            if len(content) != length:
                raise ValueError(f"its length does not fit its {count} samples")
            return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is cut off or otherwise unfit ({error}). Get a new copy.")


def check_data(data: Data, classes: int) -> None:
    """Stop on samples that would train in silence and wrongly, and on ranks whose data differ."""
    faults = []
    prints = []
    for name, (images, labels) in zip(("training", "validation"), data):
        faults += [f"The {name} data {fault}." for fault in data_faults(images, labels, classes)]
        prints += [fingerprint(images), fingerprint(labels)]
    reports = hvd.allgather_object({"faults": faults, "prints": prints})
    for rank, report in enumerate(reports):
        if report["faults"]:
            sys.exit(f"On rank {rank}: {' '.join(report['faults'])}")
        if not all(map(same_fingerprint, report["prints"], reports[0]["prints"])):
            sys.exit(
                f"Ranks 0 and {rank} have different data. All must load the same samples in the "
                "same order: check each host's files, sort any list of files, and seed any split."
            )


def data_faults(images: np.ndarray, labels: np.ndarray, classes: int) -> Iterator[str]:
    if len(labels) == 0 or len(labels) != len(images):
        yield f"has {len(images)} samples and {len(labels)} labels"
        return
    for array in (images, labels):
        rows = np.asarray(array).reshape(len(array), -1)
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            first = np.isfinite(rows).all(axis=1).argmin()
            yield f"has NaN or infinity in sample {first}. Fill it in, or leave that sample out"
    is_classifier = classes > 1 and np.ndim(labels) == 1
    if is_classifier and not np.isin(labels, range(classes)).all():
        unknown = np.setdiff1d(labels, range(classes))
        yield f"has the label {unknown[0]}, and the model's classes are 0 to {classes - 1}"


def fingerprint(array: np.ndarray) -> np.ndarray:
    """A few weighted sums. Unlike a checksum, they bear another processor's rounding."""
    rows = np.asarray(array).reshape(len(array), -1 if len(array) else 1)
    if rows.dtype.kind not in "biuf":  # such as the names of files
        rows = np.array([[zlib.crc32(str(row).encode())] for row in rows.tolist()])
    rng = np.random.default_rng(0)
    samples = rows @ rng.standard_normal(rows.shape[1], np.float32)
    return rng.standard_normal((8, len(samples))) @ samples


def same_fingerprint(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs))


def log_start(args: Namespace, data: Data, gpu: int | None, threads: int) -> None:
    training, validation = [len(labels) for _, labels in data]
    samples = f"{args.data_dir}: {training} training and {validation} validation samples"
    log_devices(samples, gpu, threads, args.no_cuda)


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl unless they are there."""
    append_metrics(folder, metrics)
    text = (
        "epoch {epoch}  loss {train_loss:.4f}  val loss {val_loss:.4f}  "
        "accuracy {val_accuracy:.2%}  {images_per_second:.0f} images/s"
    )
    log(text.format(**metrics))


def open_run(folder: Path, resume: bool, load: Callable[[Path], dict]) -> dict:
    """Where training starts. Rank 0 alone looks, and tells the rest: no shared disk is needed."""
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}}
        if not resume:
            raise FileExistsError("it exists, and --resume was not given")
        saved = load(path)
        log(f"Resuming from {path}")
        if saved["metrics"]["epoch"]:  # a kill may have come between checkpoint and metrics
            log_epoch(folder, saved["metrics"])
        return saved

    return on_rank_0("run", path, look, advice="Fix that, or change --output-dir.")


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Horovod: wait for the allreduce. On a stock build, it runs on after backward() returns."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # or step() would average once more
            yield
    else:  # an optimizer that is not Horovod's
        yield


class Rates:
    """Lays the script's schedule over the optimizer's own rates, for one step at a time.

    Between steps the optimizer holds only what you or a scheduler put there.
    """

    def __init__(self, optimizer: Optimizer, peak: float | None = None, scheduler: Any = None):
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scheduler_steps = 0
        self.is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.peak = peak or optimizer.param_groups[0]["lr"]  # here the schedule changes nothing
        self.first = self.group_rates()
        self.own: list[float] = []  # while the schedule's rates are in their place
        optimizer.register_step_post_hook(lambda *_: self.restore())

    def group_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def apply(self, rate: float) -> None:
        """Until the optimizer has stepped."""
        self.restore()
        self.own = self.group_rates()
        self.by_group = [own / self.peak * rate for own in self.own]
        self.used = self.by_group[0]
        for group, scaled in zip(self.optimizer.param_groups, self.by_group):
            group["lr"] = scaled

    def restore(self) -> None:
        for group, own in zip(self.optimizer.param_groups, self.own):
            group["lr"] = own
        self.own = []

    def group_metrics(self) -> dict:
        """The last step's rates, if they were not all the same."""
        if len(set(self.by_group)) == 1:
            return {}
        return {"lr_by_group": [float(f"{rate:.7g}") for rate in self.by_group]}

    def step_scheduler(self, val_loss: float | None = None) -> None:
        self.scheduler_steps += 1
        if self.is_plateau:
            self.scheduler.step(val_loss)
        elif self.scheduler:
            self.scheduler.step()

    def optimizer_name(self) -> str:
        """Of PyTorch's own class, below any wrapper."""
        classes = type(self.optimizer).__mro__
        return next(each.__name__ for each in classes if each.__module__.startswith("torch."))

    def state_dict(self) -> dict:
        """Nothing in it is an absolute rate, so that new flags count after a resume."""
        rates = zip(self.group_rates(), self.first)
        plateau = ("best", "num_bad_epochs", "cooldown_counter") if self.is_plateau else ()
        was_scheduled = "initial_lr" in self.optimizer.param_groups[0]
        return {
            "optimizer": self.optimizer_name(),
            "shares": [now / first if first else 1 for now, first in rates],
            "scheduler": type(self.scheduler).__name__,
            "scheduler_steps": getattr(self.scheduler, "last_epoch", self.scheduler_steps),
            "plateau": {name: getattr(self.scheduler, name) for name in plateau},
            "has_unknown_scheduler": was_scheduled and not self.scheduler,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], self.optimizer_name())
        if state["has_unknown_scheduler"]:
            log("A scheduler that build_scheduler does not return counts from 0 after a resume.")
        if state["scheduler"] != type(self.scheduler).__name__:
            log("The scheduler is not the checkpoint's, so the rates start afresh.")
        elif self.scheduler and not self.is_plateau:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
                for _ in range(state["scheduler_steps"]):
                    self.step_scheduler()
        else:
            for group, share in zip(self.optimizer.param_groups, state["shares"]):
                group["lr"] *= share
            for name, value in state["plateau"].items():
                setattr(self.scheduler, name, value)


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """A stock hvd.broadcast_optimizer_state takes a stray step, so the state comes as an object."""
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All weights and buffers, in a form that a stock Horovod can send. They share its memory."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def average_statistics(model: nn.Module) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            hvd.allreduce_(buffer, name=name)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """So that dropout and augmentation draw the same numbers after a resume."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    torch.manual_seed(epoch_seed)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    """Tensors and plain values, and the harmless objects that people save beside them."""
    check_file(path)
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):  # from PyTorch 2.6
        make_scalar = np.float64(0).__reduce__()[0]
        number_types = [type(np.dtype(code)) for code in "?ilefd"]
        harmless = [Namespace, torch.torch_version.TorchVersion, np.dtype, *number_types]
        harmless += [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
        harmless += [(PosixPath, f"{home}.PosixPath") for home in ("pathlib", "pathlib._local")]
        torch.serialization.add_safe_globals(harmless)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is not a file of tensors and plain values, and loading it could run code. "
            "Save model.state_dict() alone"
        ) from None


@torch.no_grad()
def count_classes(model: nn.Module, data: Data) -> int:
    """The model's outputs for one sample. Lazy layers get their weights here."""
    training, _ = data
    images, _ = load_batch(training, slice(1), next(model.parameters()).device)
    model.eval()
    return model(images).shape[-1]


def save_checkpoint(
    folder: Path, model: nn.Module, optimizer: Optimizer, metrics: dict, rates: Rates | None = None
) -> None:
    content = {
        "format": FORMAT,
        "metrics": metrics,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "rates": rates.state_dict() if rates else None,
    }
    write_safely(folder / CHECKPOINT, partial(write_torch, content), checksum=True)


def load_checkpoint(model: nn.Module, path: Path) -> dict:
    saved = read_torch(path)
    check_resumable(path, saved)
    model.load_state_dict(saved.pop("model"))
    return saved


if __name__ == "__main__":
    try:
        main()
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
