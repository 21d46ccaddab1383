"""Preemption: on SIGTERM all ranks save at the same step, and the job resumes in mid-epoch.

    python3 -m hvdbook run pytorch_preemption --no-cuda --output-dir runs/preempted --resume

Stop it with Ctrl-C or SIGTERM as often as you like, and run the same command again. It ends like an
uninterrupted run, at about 92% on the shipped sample. The pattern is in train.

The MNIST and ImageNet scripts do this by themselves, through Run. This recipe shows the mechanism.
"""

from __future__ import annotations

import signal
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from hvd_utils import flags, formats, guards, ranks, recipes
from hvd_utils.files import using
from hvd_utils.pytorch.files import read_torch, save_torch
from hvd_utils.pytorch.recipes import load_tensors, momentum_of, pin_device, score_on
from hvd_utils.pytorch.training import restore_optimizer, weights_of

CHECKPOINT = "checkpoint.pt"


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)

    # Horovod 3/5: scale the learning rate.
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Horovod: only rank 0 reads the checkpoint, so only its host needs the folder.
    momentum, at = ranks.on_rank_0(partial(load_checkpoint, folder, model), "checkpoint")
    restore_optimizer(optimizer, momentum)
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    train(model, optimizer, at, args)
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


# ---- Data ----
def next_batch(count: int, batch_size: int, epoch: int, done: int) -> tuple[np.ndarray, int]:
    """This rank's next samples, and the size of the global batch. The last one may be short."""
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batch = order[done : done + hvd.size() * batch_size]
    return global_batch[hvd.rank() :: hvd.size()], len(global_batch)


# ---- Training ----
def train(model: nn.Module, optimizer: Optimizer, at: dict, args: Namespace) -> None:
    """`at` holds the progress: the finished epochs, and this epoch's samples and loss."""
    device = next(model.parameters()).device
    images, labels = load_tensors("train", device)
    validation = load_tensors("t10k", device)
    # The handler only records the signal. It can come at any line, and at any step on each rank.
    signalled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signalled.append(number))

    for epoch in range(len(at["history"]), args.epochs):
        while at["done"] < len(labels):
            mine, taken = next_batch(len(labels), args.batch_size, epoch, at["done"])
            loss = take_step(model, optimizer, [images[mine], labels[mine]], args.batch_size)
            # Horovod: vote at every step, so that a signal to any rank stops all at the same step.
            votes = torch.tensor([loss, len(signalled)], dtype=torch.float64)
            loss, stop = hvd.allreduce(votes, op=hvd.Sum, name="votes").tolist()
            at["done"] += taken
            at["loss"] += loss
            if stop:
                save_checkpoint(args.output_dir, model, optimizer, at)
                ranks.log(f"Saved {at['done']} samples into epoch {epoch + 1}.")
                hvd.barrier()  # Horovod: once a rank exits, the launcher kills the others
                sys.exit(128 + signal.SIGTERM)  # not 0, or the job would look finished
        # Save before validation too, because it may outlast the scheduler's grace period.
        save_checkpoint(args.output_dir, model, optimizer, at)
        train_loss = at["loss"] / at["done"]
        metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
        at["history"].append(metrics | score_on(model, *validation))
        at["done"] = 0
        at["loss"] = 0.0
        save_checkpoint(args.output_dir, model, optimizer, at)


def take_step(model: nn.Module, optimizer: Optimizer, batch: list, batch_size: int) -> float:
    """Take one optimizer step. Return this rank's summed loss."""
    images, labels = batch
    optimizer.zero_grad()
    loss = cross_entropy(model(images), labels, reduction="sum")
    (loss / batch_size).backward()  # not the mean, so that a short batch counts for less
    optimizer.step()
    return loss.item()


# ---- Checkpoints ----
def save_checkpoint(folder: Path, model: nn.Module, optimizer: Optimizer, at: dict) -> None:
    if not all(weight.isfinite().all() for weight in model.parameters()):
        sys.exit("The weights are not finite. The last checkpoint is kept. Lower --lr.")
    if hvd.rank() != 0:  # Horovod: all ranks have the same model, so only one saves
        return
    content = {
        "format": formats.FORMAT,
        "model": model.state_dict(),
        "optimizer": momentum_of(optimizer),
        "at": at,
    }
    save_torch(content, folder / CHECKPOINT, checksum=True)
    if at["history"]:
        recipes.log_epoch(folder, at["history"][-1])


def load_checkpoint(folder: Path, model: nn.Module) -> tuple[dict, dict]:
    """Load the weights. Return the optimizer's state and the job's progress."""
    path = folder / CHECKPOINT
    if not path.exists():
        ranks.log(f"No checkpoint in {folder}, so starting afresh.")
        return {}, {"history": [], "done": 0, "loss": 0.0}
    with using(path, "Fix that, or change --output-dir."):
        saved = read_torch(path)
        formats.check_resumable(path, saved)
        model.load_state_dict(saved["model"])
        at = saved["at"]
    for metrics in at["history"]:  # the job may have died before logging these
        recipes.log_epoch(folder, metrics)
    ranks.log(f"Resuming {at['done']} samples into epoch {len(at['history']) + 1}.")
    return saved["optimizer"], at


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint and metrics.jsonl")
    add("--epochs", type=int, default=30, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    recipes.require_new_folder_or_resume(parser, args, CHECKPOINT)
    return args


if __name__ == "__main__":
    main()
