"""Contrastive learning: negatives from all ranks, and BatchNorm over all ranks.

    python3 -m hvdbook run pytorch_contrastive --no-cuda

It trains without labels. Expect about 91% on the shipped sample, when each digit is classified by
its nearest neighbours. The pattern is in contrastive_loss and distribute.
"""

from __future__ import annotations

import math
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, normalize, one_hot
from torch.optim import SGD, Optimizer

from hvd_utils import flags, guards, recipes
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device
from hvd_utils.pytorch.training import weights_of

NEIGHBOURS = 10


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    images, labels = load_tensors("train", device)  # the labels serve only to evaluate
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)
    optimizer = distribute(model, args.lr)

    for epoch in range(args.epochs):
        # Horovod: distortions are drawn per sample, so they do not depend on the number of ranks.
        distortions = draw_distortions(len(images), seed=epoch).to(device)
        losses = []
        for batch in shard(len(images), args.batch_size, epoch):
            optimizer.zero_grad()
            views = two_views(images[batch], distortions[batch])
            loss = contrastive_loss(model(views), args.temperature)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        if hvd.rank() == 0:  # in evaluation, SyncBatchNorm sends nothing
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            recipes.log_epoch(folder, metrics | evaluate(model, [images, labels], validation))
            save_torch(model.state_dict(), folder / "model.pt")
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model() -> nn.Module:
    # Horovod: nn.BatchNorm1d would see only one rank's batch.
    return nn.Sequential(
        nn.Linear(784, 512, bias=False),
        hvd.SyncBatchNorm(512),
        nn.ReLU(),
        nn.Linear(512, 256, bias=False),
        hvd.SyncBatchNorm(256),
        nn.ReLU(),
        nn.Linear(256, 64),  # the projection head, used only for the loss
    )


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


def draw_distortions(count: int, seed: int) -> Tensor:
    """Two affine transforms for each image, which shift, rotate and stretch it a little."""
    noise = torch.rand(count, 2, 2, 3, generator=torch.Generator().manual_seed(seed))
    return torch.eye(2, 3) + 0.5 * (noise - 0.5)


def two_views(images: Tensor, distortions: Tensor) -> Tensor:
    """Rows 0 and 1 show the first image, rows 2 and 3 the second, and so on."""
    twice = images.repeat_interleave(2, dim=0).view(-1, 1, 28, 28)
    grid = affine_grid(distortions.flatten(0, 1), list(twice.shape), align_corners=False)
    return grid_sample(twice, grid, align_corners=False).flatten(1)


# ---- Training ----
def contrastive_loss(embeddings: Tensor, temperature: float) -> Tensor:
    """Each of this rank's views must pick out its partner among the views of all ranks."""
    mine = normalize(embeddings)
    # Horovod: allgather is differentiable. In the backward pass, each rank receives the gradient
    # for its own rows, averaged over the losses of all ranks.
    everyone = hvd.allgather(mine, name="embeddings")
    # Take this rank's rows from `everyone`. Through `mine`, their gradient is N times too large.
    rows = torch.arange(len(mine), device=mine.device) + hvd.rank() * len(mine)
    similarities = everyone[rows] @ everyone.T / temperature
    is_itself = one_hot(rows, len(everyone)).bool()
    partners = rows.view(-1, 2).flip(1).flatten()
    return cross_entropy(similarities.masked_fill(is_itself, -math.inf), partners)


def distribute(model: nn.Module, lr: float) -> Optimizer:
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    # Horovod: the allgather has already averaged over the ranks' losses. Each rank holds only the
    # part of the gradient that flows through its own samples, so the parts must be summed.
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Sum)


@torch.no_grad()
def evaluate(model: nn.Sequential, training: list, validation: list) -> dict:
    """Classify each validation digit by a majority vote of its nearest training digits."""
    known, known_labels = training
    images, labels = validation
    model.eval()
    encoder = model[:-1]
    similarities = normalize(encoder(images)) @ normalize(encoder(known)).T
    model.train()
    nearest = similarities.topk(NEIGHBOURS).indices
    guesses = one_hot(known_labels[nearest]).sum(1).argmax(1)
    return {"val_accuracy": (guesses == labels).sum().item() / len(labels)}


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--temperature", type=float, default=0.3, help="divides the similarities in the loss")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=20, help="passes over the data")
    add("--batch-size", type=int, default=64, help="images per process, each in two views")
    add("--lr", type=float, default=0.2, help="the learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "temperature")
    recipes.require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
