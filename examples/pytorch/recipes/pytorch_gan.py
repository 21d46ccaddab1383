"""A GAN: two models, two optimizers, and noise that differs by rank.

    hvdbook run pytorch_gan --no-cuda

Expect rough but varied digits in samples.png, which is drawn anew after each epoch. The pattern
is in distribute and take_step.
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
from collections.abc import Iterable
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import nn
from torch.nn.functional import softplus
from torch.optim import Adam, Optimizer
from torchvision.utils import save_image

Split = tuple[np.ndarray, np.ndarray]  # images and labels
NOISE = 32  # the generator's inputs


def distribute(model: nn.Module, name: str, lr: float) -> Optimizer:
    hvd.broadcast_parameters(model.state_dict(prefix=f"{name}."), root_rank=0)
    # Adam's rate is not multiplied by the ranks: a GAN's balance seldom bears it.
    optimizer = Adam(model.parameters(), lr, betas=(0.5, 0.999))
    # Horovod: gradients are matched by name, and both models have a "0.weight".
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(prefix=name))


def take_step(
    models: list[nn.Module], optimizers: list[Optimizer], real: torch.Tensor, noise: torch.Tensor
) -> torch.Tensor:
    """Updates the discriminator, then the generator. Returns their losses."""
    (discriminator, generator), (d_optimizer, g_optimizer) = models, optimizers
    fake = generator(noise)

    d_optimizer.zero_grad()
    d_loss = softplus(-discriminator(real)).mean() + softplus(discriminator(fake.detach())).mean()
    # mark: discriminator-pass
    d_loss.backward()  # Horovod: one pass for both halves, as each pass starts an allreduce
    d_optimizer.step()

    g_optimizer.zero_grad()
    g_loss = softplus(-discriminator(fake)).mean()
    # Horovod: without `inputs`, this would start allreduces for the discriminator too.
    g_loss.backward(inputs=list(generator.parameters()))  # mark: generator-pass
    g_optimizer.step()
    return torch.stack([d_loss, g_loss]).detach()


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    images = torch.from_numpy(load_digits("train")[0]) * 2 - 1
    models = discriminator, generator = [model.to(device) for model in build_models()]
    optimizers = [distribute(discriminator, "d", args.lr), distribute(generator, "g", args.lr)]

    for epoch in range(args.epochs):
        # Horovod: noise belongs to the sample, so it differs by rank, and not with their number.
        noise = torch.randn(len(images), NOISE, generator=torch.Generator().manual_seed(epoch))
        losses = [
            take_step(models, optimizers, images[batch].to(device), noise[batch].to(device))
            for batch in shard(len(images), args.batch_size, epoch)
        ]
        d_loss, g_loss = hvd.allreduce(torch.stack(losses).mean(0), name="losses").tolist()
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size()}
            log_epoch(args.output_dir, metrics | {"d_loss": d_loss, "g_loss": g_loss})
            torch.save(discriminator.state_dict(), args.output_dir / "discriminator.pt")
            torch.save(generator.state_dict(), args.output_dir / "generator.pt")
            save_grid(generator, device, args.output_dir / "samples.png")
    check_replicas(w.detach().cpu().numpy() for model in models for w in model.parameters())


def build_models() -> list[nn.Module]:
    """The discriminator and the generator."""
    return [
        nn.Sequential(nn.Linear(784, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1)),
        nn.Sequential(nn.Linear(NOISE, 256), nn.LeakyReLU(0.2), nn.Linear(256, 784), nn.Tanh()),
    ]


@torch.no_grad()
def save_grid(generator: nn.Module, device: torch.device, path: Path) -> None:
    """Eight by eight samples, always from the same noise."""
    noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))
    save_image(generator(noise.to(device)).view(64, 1, 28, 28) / 2 + 0.5, path)


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--output-dir", type=Path, default=run, help="for metrics.jsonl, models and samples.png")
    add("--epochs", type=int, default=40, help="passes over the data")
    add("--batch-size", type=int, default=32, help="per process")
    add("--lr", type=float, default=0.001, help="Adam's learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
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
