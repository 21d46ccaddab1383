"""Files of unequal length in PyTorch: join, then broadcast from a rank that took every step.

    hvdbook run pytorch_uneven --no-cuda
    hvdbook run pytorch_uneven --no-cuda -np 3 --file-sizes 4000 2001  # a rank without a file

Expect about 90% on the shipped sample. The pattern is in train_epoch and catch_up.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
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

import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

Split = tuple[np.ndarray, np.ndarray]  # images and labels


def train_epoch(
    model: nn.Module, optimizer: Optimizer, batches: Iterable[Split], batch_size: int
) -> tuple[int, int, float]:
    """Returns this rank's steps, samples and summed loss."""
    device = next(model.parameters()).device
    steps, samples, total = 0, 0, 0.0
    for batch in batches:
        images, labels = (torch.from_numpy(array).to(device) for array in batch)
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels, reduction="sum")
        (loss / batch_size).backward()  # not the mean: a short batch must count for less
        optimizer.step()
        steps, samples, total = steps + 1, samples + len(labels), total + loss.item()
    # Horovod: out of data. Add zeros to the others' allreduces until they are too.
    hvd.join(device.index if device.type == "cuda" else -1)  # mark: join
    return steps, samples, total


def catch_up(model: nn.Module, optimizer: Optimizer, root: int) -> None:
    """A joined rank has missed updates, to its momentum as well as to its weights."""
    # Horovod: a stock broadcast_optimizer_state would take a stray step on a rank without a file.
    # Such a rank has no state yet, so it first learns what to make room for.
    states = [optimizer.state[weight] for weight in model.parameters()]
    forms = [{k: (v.shape, v.dtype, v.device.type) for k, v in state.items()} for state in states]
    tensors = model.state_dict()
    for number, form in enumerate(hvd.broadcast_object(forms, root, name="forms")):
        for key, (shape, dtype, device) in form.items():
            room = torch.empty(shape, dtype=dtype, device=device)
            tensors[f"optimizer.{number}.{key}"] = states[number].setdefault(key, room)
    hvd.broadcast_parameters(tensors, root)


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    folder = hvd.broadcast_object(args.output_dir, name="folder")  # its default differs by rank
    paths = write_files(folder / "files", args.file_sizes)
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    # Horovod: send each gradient's name once while all ranks are here, and drop the result. An
    # unpatched build corrupts memory if a name's first allreduce comes after a rank has joined.
    for name, weight in model.named_parameters():
        hvd.allreduce(weight.detach(), name=name)  # mark: first-allreduce

    for epoch in range(args.epochs):
        batches = read_batches(paths, args.batch_size, epoch)
        mine = train_epoch(model, optimizer, batches, args.batch_size)
        # Horovod: join returns the last rank to arrive, which need not have taken the most steps.
        steps, samples, losses = zip(*hvd.allgather_object(mine, name="counts"))
        catch_up(model, optimizer, root=steps.index(max(steps)))
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "samples": sum(samples)}
            metrics["train_loss"] = sum(losses) / sum(samples)
            log_epoch(folder, metrics | score(model, device))
            torch.save(model.state_dict(), folder / "model.pt")
    check_replicas(weight.detach().cpu().numpy() for weight in model.parameters())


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
def start(no_cuda: bool) -> torch.device:
    """Init, share the host's cores, and pin the device."""
    hvd.init()
    counts = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    if hvd.size() == 1 and any(int(os.getenv(name) or 1) > 1 for name in counts):
        sys.exit("Several processes were started, but Horovod sees 1. Launch with horovodrun.")
    if "OMP_NUM_THREADS" not in os.environ:
        share = min((os.cpu_count() or 1) // hvd.local_size(), len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(share, 1))
    torch.manual_seed(hvd.rank())  # so that it takes the broadcast to make the ranks equal
    if no_cuda or not (hvd.cuda_built() and torch.cuda.is_available()):
        return torch.device("cpu")
    torch.cuda.set_device(gpu := hvd.local_rank() % torch.cuda.device_count())
    return torch.device("cuda", gpu)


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


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def score(model: nn.Module, device: torch.device) -> dict:
    """On all the validation data, as the sample is small. The skeletons share it out."""
    images, labels = (torch.from_numpy(array).to(device) for array in load_digits("t10k"))
    logits = model.eval()(images)
    model.train()
    right = (logits.argmax(1) == labels).sum().item()
    return {"val_loss": cross_entropy(logits, labels).item(), "val_accuracy": right / len(labels)}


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
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
