"""Mixed precision with accumulation and clipping: synchronize, unscale, clip, step.

    python3 -m hvdbook run pytorch_amp --no-cuda
    python3 -m hvdbook run pytorch_amp --no-cuda --batches-per-allreduce 2 --clip 0.5

Expect about 88% on the shipped sample. On a CPU, float16 gives correct results but no speed-up. It
needs PyTorch 2.3. The pattern is in take_step.
"""

from __future__ import annotations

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
    images, labels = load_tensors("train", device)
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)
    scaler = torch.amp.GradScaler(device.type)
    passes = args.batches_per_allreduce

    # Horovod 3/5: scale the learning rate.
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size() * passes, momentum=0.9)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), backward_passes_per_step=passes
    )
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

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
def take_step(
    model: nn.Module, optimizer: Optimizer, scaler: torch.amp.GradScaler, group: list, clip: float
) -> list[torch.Tensor]:
    """Take one optimizer step on a group of batches. Return their losses."""
    optimizer.zero_grad()
    losses = []
    for images, labels in group:
        with torch.autocast(images.device.type, torch.float16):
            loss = cross_entropy(model(images), labels)
        # Horovod: the passes are summed. Divide by the group's length, as the last may be short.
        scaler.scale(loss / len(group)).backward()
        losses.append(loss.detach())

    # Horovod: average first. All ranks then hold the same gradients, including any overflow, so
    # they clip and skip the same steps, and their loss scales stay equal.
    optimizer.synchronize()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    with optimizer.skip_synchronize():  # otherwise step() would average again
        scaler.step(optimizer)
    scaler.update()
    return losses


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--batches-per-allreduce", type=int, default=4, help="batches to accumulate for a step")
    add("--clip", type=float, default=1.0, help="maximum norm of the averaged gradient")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one batch of one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "clip")
    recipes.require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
