"""The ranks' side of allreduce.py, growth.py and link.py: PyTorch's steps, which take turns.

    python in_one_job.py WORK TURNS NEW_FILE

Rank 0 prints each arm's seconds per step, and its rise in memory, turn by turn. The file is where
torch.distributed's ranks find each other.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchvision.models import resnet18

from benchmarks.stopwatch import Step, report, take_turns

Batch = tuple[Tensor, Tensor]
UNSHARED = "no shared memory"
warmed_up: set[Step] = set()


def mnist_cnn() -> tuple[nn.Module, Batch]:
    """The model of pytorch_mnist.py."""
    model = nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    return model, (torch.randn(64, 1, 28, 28), torch.randint(10, (64,)))


def resnet() -> tuple[nn.Module, Batch]:
    return resnet18(), (torch.randn(32, 3, 64, 64), torch.randint(1000, (32,)))


def transformer() -> tuple[nn.Module, Batch]:
    width, vocabulary = 384, 256
    layers = [
        nn.TransformerEncoderLayer(width, 6, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(4)
    ]
    ends = nn.Linear(width, vocabulary), nn.Flatten(0, 1)
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, *ends)
    return model, (torch.randint(vocabulary, (8, 64)), torch.randint(vocabulary, (8 * 64,)))


def layers(count: int) -> tuple[nn.Module, Batch]:
    """Each layer starts as the identity, so gradients never shrink to slow denormal numbers."""
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(count)))
    for weight in model.parameters():
        nn.init.eye_(weight)
    return model, (torch.randn(4, 256), torch.randint(256, (4,)))


MODELS = {"mnist": mnist_cnn, "resnet18": resnet, "transformer": transformer}


def training_step(
    build: Callable[[], tuple[nn.Module, Batch]], arm: str, device: torch.device | str = "cpu"
) -> Step:
    torch.manual_seed(0)
    model, batch = build()
    model.to(device)
    inputs, labels = (tensor.to(device) for tensor in batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    named = model.named_parameters(prefix=arm)
    if arm == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif arm != "no data":
        optimizer = hvd.DistributedOptimizer(optimizer, named)

    def step() -> None:
        nn.functional.cross_entropy(model(inputs), labels).backward()
        if arm == "no data":
            hvd.allreduce_(torch.zeros(1), name="barrier")
        optimizer.step()
        optimizer.zero_grad()  # last, so that every arm leaves the heap in the same state

    return step


def bare_allreduce(size_mb: int, arm: str) -> Step:
    zeros = torch.zeros(size_mb * 2**20 // 4)
    if arm == "DDP":
        return functools.partial(dist.all_reduce, zeros)
    return functools.partial(hvd.allreduce_, zeros, name=f"{size_mb} MB", op=hvd.Sum)


def arms_of(work: str) -> dict[str, Step]:
    if work == "tensor":
        return {"small": bare_allreduce(64, "defaults"), "large": bare_allreduce(640, "defaults")}
    if work == "parameters":
        small, large = functools.partial(layers, 100), functools.partial(layers, 1000)
        return {"small": training_step(small, "small"), "large": training_step(large, "large")}
    if work == "bare":
        return {arm: bare_allreduce(64, arm) for arm in (UNSHARED, "defaults", "DDP")}
    arms = ["defaults", "DDP", "no data"]
    if hvd.local_size() > 1:
        arms.insert(2, UNSHARED)  # like the defaults, it has its turn next to DDP's
    return {arm: training_step(MODELS[work], arm) for arm in arms}


def restart_if_needed(arm: str, step: Step) -> None:
    wanted = "0" if arm == UNSHARED else "1"
    if os.getenv("HOROVOD_SHARED_MEMORY", "1") != wanted:
        hvd.shutdown()
        os.environ["HOROVOD_SHARED_MEMORY"] = wanted
        hvd.init()
        warmed_up.clear()
    if step not in warmed_up:  # the first step makes the plan and the buckets
        step()
        warmed_up.add(step)


def main() -> None:
    work, turns, store = sys.argv[1:]
    hvd.init()
    dist.init_process_group("gloo", f"file://{store}", rank=hvd.rank(), world_size=hvd.size())
    arms = arms_of(work)
    report(take_turns(arms, int(turns), hvd, lambda arm: restart_if_needed(arm, arms[arm])), hvd)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
