"""What Horovod and the input cost on one GPU. Run it with a Python that has our Horovod.

    python -m benchmarks.gpu [--photos DIR] [--turns 11]

A step is timed against DDP's. Both have one rank, so Horovod's hooks are forced on, and the ratio
is that of their overheads. With --photos, pytorch_imagenet's model is fed by the script's loader,
and timed against batches that are on the GPU already. Without a GPU, all of it runs on the CPU.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import horovod.torch as hvd
import torch
import torch.distributed as dist
from horovod.torch._reducer import Reducer

from benchmarks import in_one_job, readers
from benchmarks.stopwatch import Round, Step, take_turns

ON_A_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_A_GPU else "cpu")
STEPS_A_TURN = 20 if ON_A_GPU else 1  # the GPU runs behind, and is waited for after so many


def finished(step: Step, count: int) -> Step:
    def run() -> None:
        for _ in range(count):
            step()
        if ON_A_GPU:
            torch.cuda.synchronize()

    return run


def step_arms(work: str) -> dict[str, Step]:
    build = in_one_job.MODELS[work]
    steps = {arm: in_one_job.training_step(build, arm, DEVICE) for arm in ("defaults", "DDP")}
    return {arm: finished(step, STEPS_A_TURN) for arm, step in steps.items()}


def input_arms(photos: Path, flags: list[str]) -> dict[str, Step]:
    script = readers.import_script("pytorch_imagenet")
    args = readers.flags_of(script, f"--train-dir={photos}", f"--val-dir={photos}", *flags)
    precision = script.precision_of(args, DEVICE.index)
    torch.backends.cudnn.benchmark = True
    dataset, sampler = readers.training_data(script, args)
    model = script.build_model(args.model, int(dataset.labels.max()) + 1).to(DEVICE)
    optimizer = script.build_optimizer(model, args.lr, args)
    loader = script.DataLoader(dataset, batch_sampler=sampler, **script.loader_options(args))
    resident = list(script.prefetch(loader, DEVICE))

    def train(batches: Iterable) -> None:
        for images, labels in batches:
            optimizer.zero_grad()
            script.cross_entropy(script.forward(model, images, precision), labels).backward()
            optimizer.step()

    return {
        "loader": finished(lambda: train(script.prefetch(loader, DEVICE)), 1),
        "resident data": finished(lambda: train(resident), 1),
    }


def show(work: str, results: Round) -> None:
    (ours, our_turns), (rival, their_turns) = results.items()
    pairs = zip(our_turns, their_turns)
    ratio = median(theirs["seconds"] / mine["seconds"] for mine, theirs in pairs)
    print(f"{work} on {DEVICE}: {ours} at {ratio:.2f} times the speed of {rival}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs for each class")
    parser.add_argument("--turns", type=int, default=11, help="for each arm (default: 11)")
    args, for_the_script = parser.parse_known_args()
    hvd.init()
    backend = "nccl" if ON_A_GPU else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    Reducer.is_active = lambda self: True  # type: ignore[method-assign]
    for work in in_one_job.MODELS:
        show(work, take_turns(step_arms(work), args.turns, hvd))
    if args.photos:
        results = take_turns(input_arms(args.photos, for_the_script), args.turns, hvd)
        show("pytorch_imagenet", results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
