"""Contrastive learning: negatives from all ranks, and BatchNorm over all ranks.

    python3 -m hvdbook run pytorch_contrastive --no-cuda

It trains without labels. Expect about 91% on the shipped sample, when each digit is classified by
its nearest neighbours. The pattern is in contrastive_loss and distribute.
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
import sys
import time
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, normalize, one_hot
from torch.optim import SGD, Optimizer

NEIGHBOURS = 10


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    folder = open_folder(args.output_dir)
    images, _ = load_tensors("train", device)
    model = build_model().to(device)
    optimizer = distribute(model, args.lr)

    for epoch in range(args.epochs):
        # Horovod: distortions are drawn per sample, so they do not depend on the number of ranks.
        distortions = draw_distortions(len(images), seed=epoch).to(device)
        losses = []
        for batch in shard(len(images), args.batch_size, epoch):
            optimizer.zero_grad()
            views = two_views(images[batch], distortions[batch])
            loss = contrastive_loss(model(views), args.temperature)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        if hvd.rank() == 0:  # in evaluation, SyncBatchNorm sends nothing
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            log_epoch(folder, metrics | score(model, device))
            save_model(model, folder / "model.pt")
    check_replicas(weights_of(model))


def contrastive_loss(embeddings: Tensor, temperature: float) -> Tensor:
    """Each of this rank's views must pick out its partner among the views of all ranks."""
    mine = normalize(embeddings)
    # Horovod: allgather is differentiable. In the backward pass, each rank receives the gradient
    # for its own rows, averaged over the losses of all ranks.
    everyone = hvd.allgather(mine, name="embeddings")  # mark: allgather
    # Take this rank's rows from `everyone` too. Through `mine`, their gradient would be N times too
    # large.
    rows = torch.arange(len(mine), device=mine.device) + hvd.rank() * len(mine)
    similarities = everyone[rows] @ everyone.T / temperature  # mark: rows
    is_itself = one_hot(rows, len(everyone)).bool()
    partners = rows.view(-1, 2).flip(1).flatten()
    return cross_entropy(similarities.masked_fill(is_itself, -math.inf), partners)


def distribute(model: nn.Module, lr: float) -> Optimizer:
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    # Horovod: the allgather has already averaged over the ranks' losses. Each rank holds only the
    # part of the gradient that flows through its own samples, so the parts must be summed.
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Sum)  # mark: sum


def build_model() -> nn.Module:
    # Horovod: nn.BatchNorm1d would see only one rank's batch.
    batch_norm = hvd.SyncBatchNorm  # mark: batch-norm
    return nn.Sequential(
        nn.Linear(784, 512, bias=False),
        batch_norm(512),
        nn.ReLU(),
        nn.Linear(512, 256, bias=False),
        batch_norm(256),
        nn.ReLU(),
        nn.Linear(256, 64),  # the projection head, used only for the loss
    )


def draw_distortions(count: int, seed: int) -> Tensor:
    """Two affine transforms for each image, which shift, rotate and stretch it a little."""
    noise = torch.rand(count, 2, 2, 3, generator=torch.Generator().manual_seed(seed))
    return torch.eye(2, 3) + 0.5 * (noise - 0.5)


def two_views(images: Tensor, distortions: Tensor) -> Tensor:
    """Rows 0 and 1 show the first image, rows 2 and 3 the second, and so on."""
    twice = images.repeat_interleave(2, dim=0).view(-1, 1, 28, 28)
    grid = affine_grid(distortions.flatten(0, 1), list(twice.shape), align_corners=False)
    return grid_sample(twice, grid, align_corners=False).flatten(1)


@torch.no_grad()
def score(model: nn.Sequential, device: torch.device) -> dict:
    """Classify each validation digit by a majority vote of its nearest training digits."""
    known, known_labels = load_tensors("train", device)
    images, labels = load_tensors("t10k", device)
    model.eval()
    encoder = model[:-1]
    similarities = normalize(encoder(images)) @ normalize(encoder(known)).T
    model.train()
    nearest = similarities.topk(NEIGHBOURS).indices
    guesses = one_hot(known_labels[nearest]).sum(1).argmax(1)
    return {"val_accuracy": (guesses == labels).sum().item() / len(labels)}


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--temperature", type=float, default=0.3, help="divides the similarities in the loss")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=20, help="passes over the data")
    add("--batch-size", type=int, default=64, help="images per process, each in two views")
    add("--lr", type=float, default=0.2, help="the learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr", "temperature")
    require_new_folder(parser, args, "model.pt")
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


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


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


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


def start(no_cuda: bool, guard: Callable[[int | None], None] = check_launch) -> torch.device:
    """Initialise Horovod, divide the host's cores among its ranks, and pin the device."""
    hvd.init()
    torch.set_num_threads(thread_count(hvd.local_size()))
    torch.manual_seed(hvd.rank())  # ranks start different, until the broadcast
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    guard(gpu)  # exits if the ranks are not connected, or share a GPU
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def load_tensors(split: str, device: torch.device | str) -> list[torch.Tensor]:
    """The images and the labels."""
    return [torch.from_numpy(array).to(device) for array in load_digits(split)]


def save_model(model: nn.Module, path: Path) -> None:
    write_safely(path, partial(write_torch, model.state_dict()))


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy() for weight in model.parameters()]


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
