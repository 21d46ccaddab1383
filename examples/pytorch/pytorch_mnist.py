"""MNIST in PyTorch: a complete data-parallel training script, in five lessons.

    python3 -m hvdbook run pytorch_mnist --no-cuda       # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python pytorch_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% accuracy on the shipped sample, and over 98% after two epochs of the full MNIST.
Start reading at main, which holds the five lessons. Then put in your own model and data.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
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

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    if gpu is not None:
        torch.cuda.set_device(gpu)
    threads = thread_count(hvd.local_size())
    torch.set_num_threads(threads)
    check_launch(gpu)  # exits if the ranks are not connected, or share a GPU

    data = load_mnist(args.data_dir)
    log_start(args, data, gpu, threads)
    torch.manual_seed(args.seed + hvd.rank())
    model = build_model().to("cpu" if gpu is None else "cuda")
    check_data(data, count_classes(model, data))

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch, so each
    # step must be N times as large. That is unstable early in training, so a warm-up comes first.
    peak = args.lr * hvd.size()  # mark: scaling
    schedule = partial(learning_rate, args.lr, peak, args.warmup_epochs)
    optimizer = build_optimizer(model, peak, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    # groups=1 sends them in one allreduce. Remove it if any are sparse, or if ranks skip layers.
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    # mark: averaging
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, groups=1)

    # For each step, `rates` scales the optimizer's learning rates by schedule / peak.
    scheduler = build_scheduler(optimizer, data, args)
    rates = Rates(optimizer, peak, scheduler)

    # With --resume, rank 0 reads the checkpoint and shares it. The weights follow in lesson 5.
    saved = open_run(args, data, partial(load_checkpoint, model))
    rates.load_state_dict(saved.get("rates"))
    restore_optimizer(optimizer, saved.get("optimizer"))

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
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
    """Use any optimizer, even with a learning rate per group. The warm-up rises to those values."""
    return SGD(model.parameters(), lr=lr, momentum=args.momentum)


def build_scheduler(optimizer: Optimizer, data: Data, args: Namespace) -> LRScheduler | None:
    """Return a scheduler here, such as StepLR or ReduceLROnPlateau. It steps after each epoch."""
    return None


# ---- Data ----
class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load_mnist(folder: Path) -> Data:
    """The training and validation splits. Every rank must load the same samples, in one order."""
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
    # Horovod: all ranks use the same shuffle, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    global_batches = order[: steps * size * batch_size].reshape(steps, size, batch_size)
    return global_batches[:, rank]  # mark: sharding


def load_batch(split: tuple, indices: np.ndarray | slice, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(array[indices]).to(device) for array in split]


# ---- Training ----
def learning_rate(start: float, peak: float, warmup_epochs: float, epoch: float) -> float:
    """The learning rate rises from `start` to `peak` during the warm-up, then stays there."""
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
    rates: Rates,
) -> None:
    """Train the remaining epochs. `last` is the last epoch's metrics, and `lr` the schedule."""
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
    """This rank's total loss, number of correct predictions, and number of samples."""
    model.eval()
    device = next(model.parameters()).device
    sums = np.zeros(3)
    # Horovod: the ranks take batches in turn, so each sample counts exactly once, with no padding.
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
    """Combine all ranks' results into the metrics of this epoch. `last` is the previous one's."""
    # Horovod: sum first, then divide. A mean of means is wrong when the shards differ in size.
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
    add("--data-dir", type=Path, default=sample, help="folder of IDX files in MNIST's format")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint and metrics.jsonl")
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
    check_common_flags(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

Schedule = Callable[[float], float]  # maps epochs completed to a learning rate
LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # the checkpoint format. Format 1 (no checksum or learning rates) still loads
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it
Data = list[Split]  # the training split and the validation split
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


def require_folder_to_resume(parser: ArgumentParser, args: Namespace) -> None:
    """The default --output-dir is a new folder, so --resume alone would start from epoch 1."""
    if not args.resume or args.output_dir != Path(parser.get_default("output_dir")):
        return
    checkpoints = Path("runs").glob(f"*/{CHECKPOINT}")
    ours = [path for path in checkpoints if path.parent.name.startswith(f"{Path(__file__).stem}-")]
    if not ours:
        parser.error("--resume needs --output-dir, the folder of the run to continue")
    newest = max(ours, key=os.path.getmtime).parent
    parser.error(f"--resume needs --output-dir. For the newest run, add: --output-dir {newest}")


def check_common_flags(parser: ArgumentParser, args: Namespace) -> None:
    require_folder_to_resume(parser, args)
    require_positive(parser, args, "epochs", "batch_size", "val_batch_size", "log_interval", "lr")
    require_not_negative(parser, args, "warmup_epochs", "momentum", "seed")
    if args.momentum >= 1:
        parser.error("--momentum must be below 1")
    if args.seed >= 2**31:
        parser.error("--seed must be below 2**31")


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


def rank_seed(seed: int, epoch: int) -> int:
    """A seed for dropout and augmentation. It differs by rank, and is the same after a resume."""
    rng = np.random.default_rng([seed, epoch, hvd.rank(), 2])
    return int(rng.integers(2**31))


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


def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: only one rank prints
        print(text + end, end="", flush=True)  # a single write, because mpirun tags each one


def log_devices(samples: str, gpu: int | None, threads: int, no_cuda: bool) -> None:
    device = "CPU" if gpu is None else "GPU"
    log(f"{samples}; {hvd.size()} rank(s) on {device}, {threads} thread(s) each")
    if gpu is None and not no_cuda:
        why = "no GPU was found" if hvd.cuda_built() else "Horovod was built without CUDA"
        log(f"Using the CPU: {why}.")


def log_step(epoch: int, step: int, steps: int, loss: float) -> None:
    check_finite(loss)
    line = f"epoch {epoch + 1}  step {step}/{steps}  loss {loss:.4f}"
    if sys.stderr.isatty() or os.getenv("TTY_INTERACTIVE") == "1":  # set by `hvdbook run`
        bar = "#" * (20 * step // steps)
        log(f"{line}  [{bar:20}]", end="\r")
    else:
        log(line)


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
    """Horovod: all ranks have the same model, so only rank 0 saves. If that fails, all stop."""

    def write() -> None:
        save()
        log_epoch(folder, metrics)

    on_rank_0(f"epoch-{metrics['epoch']}", folder, write)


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


def stored_checksum(path: Path) -> bytes:
    """The checksum line at the end of the file, or empty bytes if there is none."""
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
    """Check a file before loading it, because the frameworks load some corrupt files silently."""
    check_not_placeholder(path)
    stored = stored_checksum(path)
    if stored and stored != checksum_line(path, path.stat().st_size - len(stored)):
        raise ValueError("it is damaged, as its checksum does not match")


def check_format(saved: dict) -> dict:
    if saved.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(f"its format is {saved['format']}, and this script reads 1 and {FORMAT}")
    return saved


def check_same_optimizer(saved: str, ours: str) -> None:
    """Refuse to load one kind of optimizer's state into another kind."""
    if saved != ours:
        sys.exit(f"{ours} cannot resume a checkpoint of {saved}. Change --output-dir.")


def check_resumable(path: Path, saved: dict) -> None:
    if "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


def find_sample() -> Path:
    """Find the shipped MNIST sample, next to this script or in a parent folder."""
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
            f"{labels_path} has labels up to {labels.max()}, but the model's classes are 0 to "
            f"{CLASSES - 1}. Set CLASSES to {int(labels.max()) + 1} in this script."
        )
    return Split(images.astype(np.float32), labels.astype(np.int64))


def find_idx(folder: Path, name: str) -> Path:
    """Find an IDX file, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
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
    """The matching files in the folder or, if there are none, up to two levels below it."""

    def matches(place: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(place + pattern)]
        return [path for path in paths if path.is_file()]

    return matches("") or matches("*/") + matches("*/*/")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    """Read an IDX file. Each sample in it must have the given shape."""
    try:
        check_not_placeholder(path)
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header_words = 2 + len(shape)  # a type code, the sample count, and each dimension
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
                raise ValueError(f"its length does not match its {count} samples")
            return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is truncated or corrupt ({error}). Get a new copy.")


def check_data(data: Data, classes: int) -> None:
    """Exit if the samples would silently spoil training, or if the ranks have different data."""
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
    """A few weighted sums of the data. Unlike a checksum, they tolerate rounding differences."""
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
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    append_metrics(folder, metrics)
    text = (
        "epoch {epoch}  loss {train_loss:.4f}  val loss {val_loss:.4f}  "
        "accuracy {val_accuracy:.2%}  {images_per_second:.0f} images/s"
    )
    log(text.format(**metrics))


def check_same_data(metrics: dict, data: Data, folder: Path) -> None:
    """Without --data-dir, a run that was trained on other data would continue on the sample."""
    _, (_, labels) = data
    if folder == find_sample() and metrics.get("val_samples", len(labels)) != len(labels):
        sys.exit(f"This run was not trained on {folder}. Pass the --data-dir that it started with.")


def open_run(args: Namespace, data: Data, load: Callable[[Path], dict]) -> dict:
    """Start or resume a run. Only rank 0 reads the folder, so no shared disk is needed."""
    folder = args.output_dir
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if has_epochs(folder):
                raise FileNotFoundError("it is missing, though metrics.jsonl holds a run")
            if args.resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}}
        if not args.resume:
            raise FileExistsError("it exists, and --resume was not given")
        saved = load(path)
        check_same_data(saved["metrics"], data, args.data_dir)
        log(f"Resuming from {path}")
        if saved["metrics"]["epoch"]:  # the job may have died before logging these
            log_epoch(folder, saved["metrics"])
        return saved

    return on_rank_0("run", path, look, advice="Fix that, or change --output-dir.")


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Horovod: wait for the allreduce. In stock Horovod, it is still running after backward()."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # otherwise step() would average again
            yield
    else:  # an optimizer that is not Horovod's
        yield


class Rates:
    """Applies the script's learning rate schedule on top of the optimizer's own learning rate.

    The schedule is applied for one step at a time. Between steps, the optimizer holds only the
    learning rate that you, a scheduler or a callback have set.
    """

    def __init__(self, optimizer: Optimizer, peak: float, scheduler: Any):
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scheduler_steps = 0
        self.is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.peak = peak  # schedule / peak scales each step
        self.first = self.group_rates()
        self.own: list[float] = []  # the optimizer's own values, saved during a step
        optimizer.register_step_post_hook(lambda *_: self.restore())

    def group_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def apply(self, rate: float) -> None:
        """Set the scheduled learning rate, until the optimizer has taken its step."""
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
        """Each parameter group's learning rate in the last step, if they differ."""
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
        """The name of the PyTorch optimizer class under any wrapper."""
        classes = type(self.optimizer).__mro__
        return next(each.__name__ for each in classes if each.__module__.startswith("torch."))

    def state_dict(self) -> dict:
        """Save only relative learning rates, so that new flags apply after a resume."""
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
            log("The scheduler differs from the checkpoint's, so the learning rates start afresh.")
        elif self.scheduler and not self.is_plateau:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # "the optimizer has not stepped"
                for _ in range(state["scheduler_steps"]):
                    self.step_scheduler()
        else:
            for group, share in zip(self.optimizer.param_groups, state["shares"]):
                group["lr"] *= share
            for name, value in state["plateau"].items():
                setattr(self.scheduler, name, value)


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """Load state that was broadcast as an object.

    Stock Horovod's broadcast_optimizer_state is avoided, because it takes an extra optimizer step.
    """
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of all weights and buffers, in types that stock Horovod can broadcast."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def average_statistics(model: nn.Module) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            hvd.allreduce_(buffer, name=name)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """Seed dropout and augmentation, so that a resumed run draws the same numbers."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    torch.manual_seed(epoch_seed)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    """Load safely: allow only tensors, plain values and a few common, harmless types."""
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
    """Count the model's outputs. This call also initialises any lazy layers."""
    training, _ = data
    images, _ = load_batch(training, slice(1), next(model.parameters()).device)
    model.eval()
    return model(images).shape[-1]


def save_checkpoint(
    folder: Path, model: nn.Module, optimizer: Optimizer, metrics: dict, rates: Rates
) -> None:
    content = {
        "format": FORMAT,
        "metrics": metrics,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "rates": rates.state_dict(),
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
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
