"""A GAN: two models, two optimizers, and noise that differs by rank.

    python3 -m hvdbook run pytorch_gan --no-cuda

Expect rough but varied digits in samples.png, which is redrawn after each epoch. The pattern is in
distribute and take_step.
"""

from __future__ import annotations

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim import Adam, Optimizer
from torchvision.utils import save_image

from hvd_utils import flags, guards, recipes
from hvd_utils.files import write_safely
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device
from hvd_utils.pytorch.training import weights_of

NOISE = 32  # the generator's inputs


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    images, _ = load_tensors("train", "cpu")
    images = images * 2 - 1  # to the range of the generator's tanh
    torch.manual_seed(hvd.rank())
    models = [model.to(device) for model in build_models()]
    discriminator, generator = models
    optimizers = [distribute(discriminator, "d", args.lr), distribute(generator, "g", args.lr)]

    for epoch in range(args.epochs):
        # Horovod: noise is drawn per sample, so it differs by rank and is the same at any -np.
        noise = torch.randn(len(images), NOISE, generator=torch.Generator().manual_seed(epoch))
        losses = []
        for batch in shard(len(images), args.batch_size, epoch):
            real = images[batch].to(device)
            losses.append(take_step(models, optimizers, real, noise[batch].to(device)))
        d_loss, g_loss = hvd.allreduce(torch.stack(losses).mean(0), name="losses").tolist()
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size()}
            recipes.log_epoch(folder, metrics | {"d_loss": d_loss, "g_loss": g_loss})
            save_torch(discriminator.state_dict(), folder / "discriminator.pt")
            save_torch(generator.state_dict(), folder / "generator.pt")
            samples = draw_samples(generator, device)
            write_safely(folder / "samples.png", partial(save_image, samples))
    guards.check_replicas([*weights_of(discriminator), *weights_of(generator)])


# ---- Model ----
def build_models() -> list[nn.Module]:
    discriminator = nn.Sequential(nn.Linear(784, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
    generator = nn.Sequential(
        nn.Linear(NOISE, 256), nn.LeakyReLU(0.2), nn.Linear(256, 784), nn.Tanh()
    )
    return [discriminator, generator]


@torch.no_grad()
def draw_samples(generator: nn.Module, device: torch.device) -> torch.Tensor:
    """Images for a grid of eight by eight, always from the same noise."""
    noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))
    images = generator(noise.to(device)).view(64, 1, 28, 28)
    return images / 2 + 0.5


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
def distribute(model: nn.Module, name: str, lr: float) -> Optimizer:
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(prefix=f"{name}."), root_rank=0)
    # The learning rate is not scaled by the ranks, as that usually destabilises a GAN.
    optimizer = Adam(model.parameters(), lr, betas=(0.5, 0.999))
    # Horovod 4/5: average gradients. They are matched by name, and both models have a "0.weight".
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(prefix=name))


def take_step(
    models: list[nn.Module], optimizers: list[Optimizer], real: torch.Tensor, noise: torch.Tensor
) -> torch.Tensor:
    """Update the discriminator (d), then the generator (g). Return their losses."""
    discriminator, generator = models
    d_optimizer, g_optimizer = optimizers
    fake = generator(noise)

    d_optimizer.zero_grad()
    loss_on_real = softplus(-discriminator(real)).mean()
    loss_on_fake = softplus(discriminator(fake.detach())).mean()
    d_loss = loss_on_real + loss_on_fake
    d_loss.backward()  # Horovod: one backward pass for both losses, as each starts an allreduce
    d_optimizer.step()

    g_optimizer.zero_grad()
    g_loss = softplus(-discriminator(fake)).mean()
    # Horovod: without `inputs`, this would start allreduces for the discriminator too.
    g_loss.backward(inputs=list(generator.parameters()))
    g_optimizer.step()
    return torch.stack([d_loss, g_loss]).detach()


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--output-dir", type=Path, default=run, help="folder for metrics, models and samples.png")
    add("--epochs", type=int, default=40, help="passes over the data")
    add("--batch-size", type=int, default=32, help="samples per process in a batch")
    add("--lr", type=float, default=0.001, help="Adam's learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    recipes.require_new_folder(parser, args, "discriminator.pt", "generator.pt", "samples.png")
    return args


if __name__ == "__main__":
    main()
