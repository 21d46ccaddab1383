"""The ranks' side of allreduce.py and growth.py: several arms take turns in one job.

    python in_one_job.py WORK TURNS NEW_FILE

Rank 0 prints each arm's seconds per step, and its rise in memory, turn by turn. The file is where
torch.distributed's ranks find each other.
"""

from __future__ import annotations

import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchvision.models import resnet18

Step = Callable[[], object]
Batch = tuple[Tensor, Tensor]
SECONDS_A_TURN = 0.15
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


def training_step(build: Callable[[], tuple[nn.Module, Batch]], arm: str) -> Step:
    torch.manual_seed(0)
    model, (inputs, labels) = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    named = model.named_parameters(prefix=arm)
    if arm == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif arm == "groups=1":
        optimizer = hvd.DistributedOptimizer(optimizer, named, groups=1)
    elif arm != "no data":
        optimizer = hvd.DistributedOptimizer(optimizer, named)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        if arm == "no data":
            hvd.allreduce_(torch.zeros(1), name="barrier")
        optimizer.step()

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
    arms = (UNSHARED, "groups=1", "defaults", "DDP", "no data")
    return {arm: training_step(MODELS[work], arm) for arm in arms}


def restart_if_needed(arm: str, step: Step) -> None:
    wanted = "0" if arm == UNSHARED else "1"
    if os.getenv("HOROVOD_SHARED_MEMORY", "1") != wanted:
        hvd.shutdown()
        os.environ["HOROVOD_SHARED_MEMORY"] = wanted
        hvd.init()
        warmed_up.clear()
    if step not in warmed_up:  # Horovod's first step with a name takes longer
        step()
        warmed_up.add(step)


def peak_mb() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def take_turn(step: Step, count: int) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = peak_mb()
    dist.barrier()
    started = time.perf_counter()
    for _ in range(count):
        step()
    seconds = (time.perf_counter() - started) / count
    return {"seconds": seconds, "mb": peak_mb() - before}


def take_turns(arms: dict[str, Step], turns: int) -> dict[str, list[dict[str, float]]]:
    """Alternates forwards and backwards, so that drift in the machine's speed favours no arm."""
    for step in arms.values():
        take_turn(step, 2)  # the framework's first steps are slow
    slowest = max(take_turn(step, 1)["seconds"] for step in arms.values())
    count = hvd.broadcast_object(math.ceil(SECONDS_A_TURN / slowest))
    results: dict[str, list[dict[str, float]]] = {arm: [] for arm in arms}
    for turn in range(turns):
        for arm in reversed(arms) if turn % 2 else arms:
            restart_if_needed(arm, arms[arm])
            results[arm].append(take_turn(arms[arm], count))
    return results


def main() -> None:
    work, turns, store = sys.argv[1:]
    hvd.init()
    dist.init_process_group("gloo", f"file://{store}", rank=hvd.rank(), world_size=hvd.size())
    results = take_turns(arms_of(work), int(turns))
    if hvd.rank() == 0:
        print("result", json.dumps(results), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
