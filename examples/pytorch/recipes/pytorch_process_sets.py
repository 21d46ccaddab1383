"""Process sets: groups of ranks train different models in one job, and the best one is kept.

    python3 -m hvdbook run pytorch_process_sets --no-cuda -np 4

Expect the wider network to win, with about 93% on the shipped sample. With fewer ranks than models,
a group trains several in turn. The pattern is in form_groups and Candidate.
"""

from __future__ import annotations

import math
import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD

from hvd_utils import flags, recipes
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device, score_on


def main() -> None:
    args = parse_args()
    os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"  # Horovod: before init, for add_process_set
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    training = load_tensors("train", device)
    validation = load_tensors("t10k", device)
    groups = form_groups(len(args.widths))
    candidates = {
        width: Candidate(width, group, args.lr, device)
        for width, group in zip(args.widths, groups)
        if group.included()
    }

    for epoch in range(args.epochs):
        mine = {}
        for width, candidate in candidates.items():
            train_loss = candidate.train_epoch(training, args.batch_size, epoch)
            mine[width] = {"train_loss": train_loss, **score_on(candidate.model, *validation)}
        # Horovod: a collective without a process set spans all ranks, so the groups meet here.
        reports = hvd.allgather_object(mine, name="scores")
        scores = {width: metrics for report in reports for width, metrics in report.items()}
        best = compare(scores, epoch, folder)

    # Horovod: rank 0 may not be in the best group, and only it writes files.
    winner = candidates[best].model if best in candidates else build_model(best).to(device)
    sender = next(rank for rank, report in enumerate(reports) if best in report)
    hvd.broadcast_parameters(winner.state_dict(), root_rank=sender)
    if hvd.rank() == 0:
        save_torch(winner.state_dict(), folder / "model.pt")
        print(f"The best width is {best}. Its model is in {folder}.")


# ---- Model ----
def build_model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


# ---- Training ----
def form_groups(models: int) -> list[hvd.ProcessSet]:
    """Assign a group to each model. Adjacent ranks stay together, as they often share a host."""
    count = min(models, hvd.size())
    if count == 1:  # Horovod: the set of all ranks exists, and cannot be added again
        return [hvd.global_process_set] * models
    members = np.array_split(np.arange(hvd.size()), count)
    # Horovod: every rank adds every set, in the same order, even a set that it is not in.
    groups = [hvd.add_process_set(ranks.tolist()) for ranks in members]
    return [groups[model % count] for model in range(models)]


class Candidate:
    """One model, trained by one group. Horovod: every collective here names that group."""

    def __init__(self, width: int, group: hvd.ProcessSet, lr: float, device: torch.device):
        self.group = group
        torch.manual_seed(group.rank())  # so the initial weights do not depend on the group
        self.model = build_model(width).to(device)
        # Horovod 5/5: broadcast. broadcast_parameters takes no process set. root_rank is global.
        for name, tensor in self.model.state_dict(prefix=f"{width}.").items():
            hvd.broadcast_(tensor, root_rank=group.ranks[0], name=name, process_set=group)
        optimizer = SGD(self.model.parameters(), lr, momentum=0.9)
        names = self.model.named_parameters(prefix=str(width))
        # Horovod 4/5: average gradients.
        self.optimizer = hvd.DistributedOptimizer(optimizer, names, process_set=group)

    def train_epoch(self, data: list[Tensor], batch_size: int, epoch: int) -> float:
        """All models see the same batches, however many ranks each has. Return the mean loss."""
        images, labels = data
        # Horovod: use the group's rank and size. The global ones would skip part of each batch.
        rank, size = self.group.rank(), self.group.size()
        order = np.random.default_rng(epoch).permutation(len(labels))
        total = torch.zeros((), device=images.device)
        for first in range(0, len(order), batch_size):
            mine = order[first + rank : first + batch_size : size]
            self.optimizer.zero_grad()
            loss = cross_entropy(self.model(images[mine]), labels[mine], reduction="sum")
            (loss * size / batch_size).backward()  # the optimizer divides by the size again
            self.optimizer.step()
            total += loss.detach()
        total = hvd.allreduce(total, op=hvd.Sum, name="loss", process_set=self.group)
        return total.item() / len(order)


def compare(scores: dict[int, dict], epoch: int, folder: Path) -> int:
    """Log the best model's metrics, and each model's accuracy. Return the best width."""
    finite = [width for width in sorted(scores) if math.isfinite(scores[width]["val_loss"])]
    if not finite:
        sys.exit(f"The loss is not finite in epoch {epoch + 1}, for any model. Lower --lr.")
    best = min(finite, key=lambda width: scores[width]["val_loss"])
    if hvd.rank() == 0:
        metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "best_width": best, **scores[best]}
        for width in sorted(scores):
            metrics[f"val_accuracy_{width}"] = scores[width]["val_accuracy"]
        recipes.log_epoch(folder, metrics)
    return best


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--widths", type=int, nargs="+", default=[16, 256], help="each model's hidden layer size")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the best model")
    add("--epochs", type=int, default=15, help="passes over the data")
    add("--batch-size", type=int, default=128, help="per model, divided among its processes")
    add("--lr", type=float, default=0.1, help="the learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    if min(args.widths) < 1 or len(set(args.widths)) < len(args.widths):
        parser.error("--widths must be above 0, and differ from each other")
    recipes.require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
