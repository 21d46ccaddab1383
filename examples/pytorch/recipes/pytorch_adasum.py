"""Adasum: combining the ranks' updates without scaling the learning rate. Needs MPI.

    python3 -m hvdbook run pytorch_adasum --mpi --no-cuda
    python3 -m hvdbook run pytorch_adasum --mpi --no-cuda -np 4

Expect about 90% on the shipped sample. The pattern is in distribute.
"""

from __future__ import annotations

import math
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from hvd_utils import flags, guards, recipes
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device, score_on
from hvd_utils.pytorch.training import weights_of


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    training = load_tensors("train", "cpu")
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)
    optimizer = distribute(model, args.lr, device)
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
def distribute(model: nn.Module, lr: float, device: torch.device) -> Optimizer:
    # Horovod: with NCCL, a host's GPUs are averaged, and Adasum works between hosts only.
    averaged = hvd.local_size() if device.type == "cuda" and hvd.nccl_built() else 1
    if hvd.size() > 1 and not hvd.mpi_enabled():
        sys.exit("Adasum needs MPI, and this job runs on Gloo. Launch it with --mpi.")
    parts = hvd.size() // averaged
    if not math.log2(parts).is_integer():
        what = "hosts" if averaged > 1 else "processes"
        sys.exit(f"Adasum needs 1, 2, 4, 8... {what}, a power of two, and has {parts}.")

    # Horovod: Adasum adds orthogonal updates and averages parallel ones. That already enlarges the
    # step, so scale the learning rate only by the number of ranks that are plainly averaged.
    optimizer = SGD(model.parameters(), lr=lr * averaged, momentum=0.9)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Adasum)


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
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    recipes.require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
