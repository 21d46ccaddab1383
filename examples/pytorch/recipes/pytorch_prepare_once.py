"""Preparing data once a host, while the other ranks wait at a barrier.

    hvdbook run pytorch_prepare_once --no-cuda
    HOROVOD_STALL_CHECK_TIME_SECONDS=2 hvdbook run pytorch_prepare_once --no-cuda --delay 6

The second shows a stall warning for a rank that is merely slow, and then trains as the first
does. Expect about 90% on the shipped sample. The pattern is in prepare_once.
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
from collections.abc import Iterable
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD

Split = tuple[np.ndarray, np.ndarray]  # images and labels


def prepare_once(path: Path, delay: float) -> dict[str, torch.Tensor]:
    # Horovod: local rank 0, not rank 0. Each host may have a disk of its own.
    if hvd.local_rank() == 0 and not path.exists():
        # Hosts that do share a disk must not write into each other's draft.
        draft = path.with_name(f"partial-{os.uname().nodename}-{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                torch.save(prepare(delay), file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)  # the name appears only when the file is whole
        except Exception as error:  # Horovod: exit, and the job ends. Never go on without it.
            sys.exit(f"Rank {hvd.rank()} could not prepare {path}: {error}")
        finally:
            if draft.exists():
                draft.unlink()
    hvd.barrier()  # Horovod: outside the `if`. All ranks call it, also when the file was there.
    try:
        return torch.load(str(path), weights_only=True, mmap=True)  # one copy in memory a host
    except Exception as error:  # a damaged file can raise anything
        sys.exit(f"Cannot read {path}: {error}. Delete it, and it is prepared again.")


def prepare(delay: float) -> dict[str, torch.Tensor]:
    """The slow work: yours may download, decode or tokenise. It must call no collective."""
    print(f"Rank {hvd.rank()} prepares the data for {os.uname().nodename}.", flush=True)
    time.sleep(delay)
    images, labels = map(torch.from_numpy, load_digits("train"))
    return {"images": images, "labels": labels}


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    folder = hvd.broadcast_object(args.output_dir, name="folder")  # its default differs by rank
    data = prepare_once((args.cache_dir or folder) / "digits.pt", args.delay)
    images, labels = data["images"], data["labels"]
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    for epoch in range(args.epochs):
        losses = []
        for batch in shard(len(labels), args.batch_size, epoch):
            optimizer.zero_grad()
            loss = cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            log_epoch(folder, metrics | score(model, device))
            torch.save(model.state_dict(), folder / "model.pt")
    check_replicas(weight.detach().cpu().numpy() for weight in model.parameters())


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--cache-dir", type=Path, help="keeps the prepared data between runs; else --output-dir")
    add("--delay", type=float, default=0, help="seconds that preparing takes longer")
    add("--output-dir", type=Path, default=run, help="for metrics.jsonl and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if not 0 <= args.delay < math.inf:
        parser.error("--delay must be 0 or more")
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


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, a row a step."""
    if not (steps := count // (whole := hvd.size() * batch_size)):
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    return order[: steps * whole].reshape(steps, hvd.size(), batch_size)[:, hvd.rank()]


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
