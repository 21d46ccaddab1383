r"""Preparing data once per host, while the other ranks wait at a barrier.

    python3 -m hvdbook run pytorch_prepare_once --no-cuda
    HOROVOD_STALL_CHECK_TIME_SECONDS=2 \
        python3 -m hvdbook run pytorch_prepare_once --no-cuda --delay 6

The second command shows a stall warning for a rank that is only slow, and then trains like the
first. Expect about 90% on the shipped sample. The pattern is in prepare_once.
"""

from __future__ import annotations

import math
import os
import sys
import time
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from hvd_utils import flags, guards, recipes
from hvd_utils.files import first_cause
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device, score_on
from hvd_utils.pytorch.training import weights_of


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    cache_folder = args.cache_dir or folder
    prepared = prepare_once(cache_folder / "digits.pt", args.delay)
    training = [prepared["images"], prepared["labels"]]
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)

    # Horovod 3/5: scale the learning rate.
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    for epoch in range(args.epochs):
        train_loss = train_epoch(model, optimizer, training, args.batch_size, epoch)
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            recipes.log_epoch(folder, metrics | score_on(model, *validation))
            save_torch(model.state_dict(), folder / "model.pt")
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


# ---- Data ----
def prepare_once(path: Path, delay: float) -> dict[str, torch.Tensor]:
    # Horovod: local rank 0, not rank 0. Each host may have a disk of its own.
    if hvd.local_rank() == 0 and not os.path.exists(path):
        save_whole(prepare(delay), path)
    hvd.barrier()  # Horovod: outside the `if`, as all ranks must call it, even on a cache hit
    try:
        return torch.load(str(path), weights_only=True, mmap=True)  # one copy in memory per host
    except Exception as error:  # a corrupt file can raise any exception
        sys.exit(f"Cannot read {path}: {error}. Delete it to have it prepared again.")


def prepare(delay: float) -> dict[str, torch.Tensor]:
    """The slow work, such as downloading, decoding or tokenising. It must call no collective."""
    print(f"Rank {hvd.rank()} prepares the data for {os.uname().nodename}.", flush=True)
    time.sleep(delay)
    images, labels = load_tensors("train", "cpu")
    return {"images": images, "labels": labels}


def save_whole(data: dict[str, torch.Tensor], path: Path) -> None:
    """The file gets its final name only when it is complete."""
    # Hosts may share a disk, so each one writes its own temporary file.
    draft = path.with_name(f"partial-{os.uname().nodename}-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            torch.save(data, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises either when the disk is full
        # Horovod: exit to end the job. Never continue without data.
        sys.exit(f"Rank {hvd.rank()} could not prepare {path}: {first_cause(error)}")
    finally:
        if os.path.exists(draft):
            draft.unlink()


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


# ---- Training ----
def train_epoch(
    model: nn.Module, optimizer: Optimizer, data: list, batch_size: int, epoch: int
) -> float:
    """Train for one epoch. Return the mean loss over all ranks."""
    device = next(model.parameters()).device
    images, labels = data
    losses = []
    for batch in shard(len(labels), batch_size, epoch):
        optimizer.zero_grad()
        loss = cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return hvd.allreduce(torch.stack(losses).mean(), name="loss").item()


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--cache-dir", type=Path, help="folder for the prepared data; None uses --output-dir")
    add("--delay", type=float, default=0, help="extra seconds to spend preparing the data")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    if not 0 <= args.delay < math.inf:
        parser.error("--delay must be 0 or more")
    recipes.require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
