"""Mixed precision with accumulation and clipping: synchronize, unscale, clip, step.

    hvdbook run pytorch_amp --no-cuda
    hvdbook run pytorch_amp --no-cuda --batches-per-allreduce 2 --clip 0.5

Expect about 88% on the shipped sample. On a CPU float16 is as right as on a GPU, but no faster.
It needs PyTorch 2.3. The pattern is in take_step.
"""

from __future__ import annotations

import atexit
import contextlib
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
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    folder = open_folder(args.output_dir)
    images, labels = load_tensors("train", device)
    model = build_model().to(device)
    passes = args.batches_per_allreduce
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size() * passes, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), backward_passes_per_step=passes
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    scaler = torch.amp.GradScaler(device.type)

    for epoch in range(args.epochs):
        batches = shard(len(labels), args.batch_size, epoch)
        losses = []
        for first in range(0, len(batches), passes):
            group = [(images[batch], labels[batch]) for batch in batches[first : first + passes]]
            losses += take_step(model, optimizer, scaler, group, args.clip)
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            metrics["loss_scale"] = scaler.get_scale()
            log_epoch(folder, metrics | score(model, device))
            save_model(model, folder / "model.pt")
    check_replicas(weights_of(model))


def take_step(
    model: nn.Module, optimizer: Optimizer, scaler: torch.amp.GradScaler, group: list, clip: float
) -> list[torch.Tensor]:
    """One update from a group of batches. Returns their losses."""
    optimizer.zero_grad()
    losses = []
    for images, labels in group:
        with torch.autocast(images.device.type, torch.float16):
            loss = cross_entropy(model(images), labels)
        # Horovod: the passes are summed. Divide by this group's length: the last may be short.
        scaler.scale(loss / len(group)).backward()
        losses.append(loss.detach())

    # Horovod: average first. From here all ranks hold the same gradients, an overflow included,
    # so all clip alike, all skip alike, and their scales stay equal.
    optimizer.synchronize()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    with optimizer.skip_synchronize():  # or step would average once more
        scaler.step(optimizer)
    scaler.update()
    return losses


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--batches-per-allreduce", type=int, default=4, help="batches to accumulate for a step")
    add("--clip", type=float, default=1.0, help="the greatest norm of the averaged gradient")
    add("--output-dir", type=Path, default=run, help="for metrics.jsonl and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one batch of one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr", "batches_per_allreduce", "clip")
    require_new_folder(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # follows the framework's own file, whose readers ignore it


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


def new_run_folder() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"runs/{Path(__file__).stem}-{now}-{os.getpid()}"


def require_positive(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")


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


def check_size() -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and hvd.size() == 1:
        sys.exit(f"{started} processes were started, but Horovod sees 1. Launch with horovodrun.")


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


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def find_sample() -> Path:
    """The shipped digits, beside this script or in a folder above it."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/mnist-sample").is_dir():
            return folder / "data/mnist-sample"
    return Path("data/mnist-sample")


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl, unless they are there."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        words = [f"{name} {round(value, 4)}" for name, value in metrics.items()]
        print("  ".join(words), flush=True)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def load_digits(split: str) -> Split:
    """Flat images from 0 to 1, and their labels. The split is train or t10k."""
    folder = find_sample()
    try:
        images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        digits = np.frombuffer(labels, np.uint8, offset=8)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot read {folder}: {error}. `hvdbook new` copies a recipe with its data.")
    return Split(pixels / np.float32(255), digits.astype(np.int64))


def has_metrics(folder: Path) -> bool:
    path = folder / "metrics.jsonl"
    return path.exists() and path.stat().st_size > 0


def require_new_folder(parser: ArgumentParser, args: Namespace) -> None:
    if has_metrics(args.output_dir):
        parser.error(f"{args.output_dir} holds a run already. Change --output-dir.")


def open_folder(folder: Path) -> Path:
    """Rank 0 makes and locks its output folder. All get that path, as each has another default."""

    def lock() -> Path:
        lock_folder(folder)
        return folder

    return on_rank_0("folder", folder, lock, advice="Check --output-dir.")


def start(no_cuda: bool) -> torch.device:
    """Init, share the host's cores, and pin the device."""
    hvd.init()
    check_size()
    torch.set_num_threads(thread_count(hvd.local_size()))
    torch.manual_seed(hvd.rank())  # so that it takes the broadcast to make the ranks equal
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def load_tensors(split: str, device: torch.device | str) -> list[torch.Tensor]:
    """The images and the labels."""
    return [torch.from_numpy(array).to(device) for array in load_digits(split)]


@torch.no_grad()
def score(model: nn.Module, device: torch.device) -> dict:
    """On all the validation data, as the sample is small. The MNIST scripts share it out."""
    images, labels = load_tensors("t10k", device)
    model.eval()
    logits = model(images)
    model.train()
    correct = (logits.argmax(1) == labels).sum().item()
    return {"val_loss": cross_entropy(logits, labels).item(), "val_accuracy": correct / len(labels)}


def save_model(model: nn.Module, path: Path) -> None:
    write_safely(path, partial(write_torch, model.state_dict()))


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy() for weight in model.parameters()]


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
