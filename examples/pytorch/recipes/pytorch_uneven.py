"""Files of unequal length in PyTorch: join, then broadcast from a rank that took every step.

    python3 -m hvdbook run pytorch_uneven --no-cuda
    python3 -m hvdbook run pytorch_uneven --no-cuda -np 3 --file-sizes 4000 2001

The second command leaves one rank without a file. Expect about 90% on the shipped sample. The
pattern is in train_epoch and catch_up.
"""

from __future__ import annotations

from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from hvd_utils import flags, guards, recipes, uneven
from hvd_utils.arrays import Split
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device, score_on
from hvd_utils.pytorch.training import weights_of


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    paths = list_files(folder / "files", args.file_sizes)
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)

    # Horovod 3/5: scale the learning rate.
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    # Horovod: allreduce each gradient's name once while all ranks are active, and drop the result.
    # An unpatched build corrupts memory if a name's first allreduce comes after a rank has joined.
    for name, weight in model.named_parameters():
        hvd.allreduce(weight.detach(), name=name)

    for epoch in range(args.epochs):
        batches = read_batches(paths, args.batch_size, epoch)
        mine = train_epoch(model, optimizer, batches, args.batch_size)
        everyones = hvd.allgather_object(mine._asdict(), name="counts")
        # Horovod: join returns the last rank to arrive, which need not have taken the most steps.
        steps = [work["steps"] for work in everyones]
        catch_up(model, optimizer, root=steps.index(max(steps)))
        if hvd.rank() == 0:
            samples = sum(work["samples"] for work in everyones)
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "samples": samples}
            metrics["train_loss"] = sum(work["loss"] for work in everyones) / samples
            recipes.log_epoch(folder, metrics | score_on(model, *validation))
            save_torch(model.state_dict(), folder / "model.pt")
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


# ---- Data ----
def list_files(folder: Path, sizes: list[int]) -> list[Path]:
    """This rank's files, cut from the sample. With real data, take this slice of a sorted list."""
    numbers = range(len(sizes))[hvd.rank() :: hvd.size()]  # Horovod: one rank per file
    return uneven.write_files(folder, sizes, numbers)


def read_batches(paths: list[Path], batch_size: int, epoch: int) -> Iterator[Split]:
    """Read one file at a time. The last batch of each file may be short."""
    rng = np.random.default_rng([epoch, hvd.rank()])
    for number in rng.permutation(len(paths)):
        with np.load(paths[number]) as file:
            images = file["images"]
            labels = file["labels"]
        order = rng.permutation(len(labels))
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            yield Split(images[batch], labels[batch])


# ---- Training ----
class Work(NamedTuple):
    """What one rank did in an epoch."""

    steps: int
    samples: int
    loss: float  # summed over the samples


def train_epoch(
    model: nn.Module, optimizer: Optimizer, batches: Iterable[Split], batch_size: int
) -> Work:
    device = next(model.parameters()).device
    steps = 0
    samples = 0
    total_loss = 0.0
    for batch in batches:
        images, labels = [torch.from_numpy(array).to(device) for array in batch]
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels, reduction="sum")
        (loss / batch_size).backward()  # not the mean, so that a short batch counts for less
        optimizer.step()
        steps += 1
        samples += len(labels)
        total_loss += loss.item()
    # Horovod: this rank is out of data. It adds zeros to the allreduces until all ranks finish.
    hvd.join(device.index if device.type == "cuda" else -1)
    return Work(steps, samples, total_loss)


def catch_up(model: nn.Module, optimizer: Optimizer, root: int) -> None:
    """Broadcast the weights and the momentum, because a rank that joined early missed updates."""
    # Horovod: stock broadcast_optimizer_state would take an extra step on a rank without a file.
    # Such a rank has no optimizer state yet, so it first receives the shapes to allocate.
    tensors = model.state_dict()
    for weight_name, weight in model.named_parameters():
        state = optimizer.state[weight]
        forms = {key: (each.shape, each.dtype, each.device.type) for key, each in state.items()}
        forms = hvd.broadcast_object(forms, root, name="forms")
        for key, (shape, dtype, device) in forms.items():
            if key not in state:
                state[key] = torch.empty(shape, dtype=dtype, device=device)
            tensors[f"{weight_name}.{key}"] = state[key]
    hvd.broadcast_parameters(tensors, root)


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--file-sizes", type=int, nargs="+", default=[900, 2600, 1500, 1001], help="in samples")
    add("--output-dir", type=Path, default=run, help="folder for data files, metrics and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    uneven.check_file_sizes(parser, args.file_sizes)
    recipes.require_new_folder(parser, args, "model.pt", "files")
    return args


if __name__ == "__main__":
    main()
