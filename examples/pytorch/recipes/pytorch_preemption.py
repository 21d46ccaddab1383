"""Preemption: on SIGTERM all ranks save at one step, and a resume goes on in mid-epoch.

    hvdbook run pytorch_preemption --no-cuda --output-dir runs/preempted --resume

Stop it with Ctrl-C or SIGTERM as often as you like, and give the same command again. It ends as an
unbroken run does, at about 92% on the shipped sample. The pattern is in train.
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
import signal
import sys
import time
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PosixPath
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
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Horovod: rank 0 alone reads the checkpoint, so only its host needs the folder.
    load = partial(load_checkpoint, folder, model)
    advice = "Fix that, or change --output-dir."
    momentum, at = on_rank_0("saved", folder / CHECKPOINT, load, advice)
    restore_optimizer(optimizer, momentum)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    train(model, optimizer, at, args)
    check_replicas(weights_of(model))


def train(model: nn.Module, optimizer: Optimizer, at: dict, args: Namespace) -> None:
    """`at` says where the job is: its finished epochs, and the samples and loss of this one."""
    device = next(model.parameters()).device
    images, labels = load_tensors("train", device)
    # The handler only takes note. It runs at any line, and at another step on each rank.
    signalled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signalled.append(number))

    for epoch in range(len(at["history"]), args.epochs):
        while at["done"] < len(labels):
            mine, taken = next_batch(len(labels), args.batch_size, epoch, at["done"])
            loss = take_step(model, optimizer, [images[mine], labels[mine]], args.batch_size)
            # Horovod: vote at every step. A signal to any one rank stops them all at this one.
            votes = torch.tensor([loss, len(signalled)], dtype=torch.float64)
            loss, stop = hvd.allreduce(votes, op=hvd.Sum, name="votes").tolist()
            at["done"] += taken
            at["loss"] += loss
            if stop:
                save_checkpoint(args.output_dir, model, optimizer, at)
                log(f"Saved {at['done']} samples into epoch {epoch + 1}.")
                hvd.barrier()  # Horovod: when one rank exits, the launcher soon kills the rest
                sys.exit(128 + signal.SIGTERM)  # not 0, or the job would look finished
        save_checkpoint(args.output_dir, model, optimizer, at)  # scoring may outlast a warning
        train_loss = at["loss"] / at["done"]
        metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
        at["history"].append(metrics | score(model, device))
        at["done"] = 0
        at["loss"] = 0.0
        save_checkpoint(args.output_dir, model, optimizer, at)


def save_checkpoint(folder: Path, model: nn.Module, optimizer: Optimizer, at: dict) -> None:
    if not all(weight.isfinite().all() for weight in model.parameters()):
        sys.exit("The weights are not finite. The last checkpoint stands. Lower --lr.")
    if hvd.rank() != 0:  # Horovod: the ranks are equal, so one saves for all
        return
    content = {
        "format": FORMAT,
        "model": model.state_dict(),
        "optimizer": momentum_of(optimizer),
        "at": at,
    }
    write_safely(folder / CHECKPOINT, partial(write_torch, content), checksum=True)
    if at["history"]:
        log_epoch(folder, at["history"][-1])


def load_checkpoint(folder: Path, model: nn.Module) -> tuple[dict, dict]:
    """Returns the optimizer's state, and where the job is."""
    path = folder / CHECKPOINT
    if not path.exists():
        log(f"No checkpoint in {folder}, so starting afresh.")
        return {}, {"history": [], "done": 0, "loss": 0.0}
    saved = read_torch(path)
    check_resumable(path, saved)
    model.load_state_dict(saved["model"])
    at = saved["at"]
    for metrics in at["history"]:  # a kill may have come between checkpoint and metrics
        log_epoch(folder, metrics)
    log(f"Resuming {at['done']} samples into epoch {len(at['history']) + 1}.")
    return saved["optimizer"], at


def next_batch(count: int, batch_size: int, epoch: int, done: int) -> tuple[np.ndarray, int]:
    """This rank's next samples, and how many all ranks take. An epoch's last step may be short."""
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    global_batch = order[done : done + hvd.size() * batch_size]
    return global_batch[hvd.rank() :: hvd.size()], len(global_batch)


def take_step(model: nn.Module, optimizer: Optimizer, batch: list, batch_size: int) -> float:
    """Returns this rank's summed loss."""
    images, labels = batch
    optimizer.zero_grad()
    loss = cross_entropy(model(images), labels, reduction="sum")
    (loss / batch_size).backward()  # not the mean: a short batch must count for less
    optimizer.step()
    return loss.item()


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--resume", action="store_true", help="go on from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="for the checkpoint and metrics.jsonl")
    add("--epochs", type=int, default=30, help="in all, with those before a resume")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr")
    require_new_folder_or_resume(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # of the checkpoint. Format 1 has no checksum and no rates, and still opens
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # follows the framework's own file, whose readers ignore it
CHECKPOINT = "checkpoint.pt"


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


def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: one rank speaks for all
        print(text + end, end="", flush=True)  # one write, as mpirun puts a tag before each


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


def check_resumable(path: Path, saved: dict) -> None:
    if "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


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


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """A stock hvd.broadcast_optimizer_state takes a stray step, so the state comes as an object."""
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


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


def require_new_folder_or_resume(parser: ArgumentParser, args: Namespace) -> None:
    is_used = has_metrics(args.output_dir) or (args.output_dir / CHECKPOINT).exists()
    if is_used and not args.resume:
        parser.error(f"{args.output_dir} holds a run already. Add --resume, or change the folder.")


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


def momentum_of(optimizer: Optimizer) -> dict:
    """A copy of the optimizer's state, on the CPU."""
    copies = {}
    for index, state in optimizer.state_dict()["state"].items():
        copies[index] = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    return copies


@torch.no_grad()
def score(model: nn.Module, device: torch.device) -> dict:
    """On all the validation data, as the sample is small. The MNIST scripts share it out."""
    images, labels = load_tensors("t10k", device)
    model.eval()
    logits = model(images)
    model.train()
    correct = (logits.argmax(1) == labels).sum().item()
    return {"val_loss": cross_entropy(logits, labels).item(), "val_accuracy": correct / len(labels)}


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy() for weight in model.parameters()]


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
