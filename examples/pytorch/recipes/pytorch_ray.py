"""Horovod on Ray: Ray starts the ranks, and each runs an ordinary training function.

    python3 -m hvdbook run pytorch_ray --no-cuda

Expect about 93% on the shipped sample. The first run installs Ray. The script starts Ray on this
machine, unless --address names a cluster. The pattern is in launch.
"""

from __future__ import annotations

import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

import hvd_utils
from hvd_utils import flags, guards
from hvd_utils.arrays import Split
from hvd_utils.pytorch import driver
from hvd_utils.pytorch.recipes import pin_device, score_on
from hvd_utils.pytorch.training import weights_of
from hvd_utils.recipes import check_metrics, load_digits, log_epoch, open_folder, require_new_folder

# Ray reads these variables at import. The first keeps a local Ray on the loopback interface.
if not any(word.startswith("--address") for word in sys.argv):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray
from horovod.ray import RayExecutor
from ray.util.queue import Queue


def main() -> None:
    args = parse_args()
    data = {split: load_digits(split) for split in ("train", "t10k")}
    if "HOROVOD_RANK" in os.environ:  # the ranks are already running, as under `hvdbook check`
        hvd.init()
        folder = open_folder(args.output_dir)
        result = train(data, args, partial(log_epoch, folder))
    else:
        folder = open_folder(args.output_dir)
        result = launch(data, args)
    if result:  # it is empty on the ranks other than 0
        driver.save_result(folder, result)


# ---- Ray ----
def launch(data: dict[str, Split], args: Namespace) -> dict:
    """Run the job, and return rank 0's result. This process is the driver, and not a rank."""
    start_ray(args)
    use_gpu = hvd.cuda_built() and not args.no_cuda and "GPU" in ray.cluster_resources()
    # Horovod: all ranks must run at once, so Ray reserves a CPU for each before it starts any.
    executor = RayExecutor(RayExecutor.create_settings(), args.num_proc, use_gpu=use_gpu)
    try:
        executor.start()
        queue = Queue(actor_options={"num_cpus": 0})  # carries rank 0's metrics to this process
        with driver.saving_metrics(queue, args.output_dir):
            results = executor.run(driver.in_a_worker, args=[train, data, args, queue.put])
        executor.shutdown()
    except TimeoutError:
        sys.exit(f"Ray cannot schedule {args.num_proc} ranks at once. Ask for fewer.")
    finally:
        ray.shutdown()
    return results[0]


def start_ray(args: Namespace) -> None:
    runtime_env = {"py_modules": [hvd_utils]}  # Ray sends train, but not what it imports
    if not args.address:
        ray.init("local", num_cpus=args.num_proc, include_dashboard=False, runtime_env=runtime_env)
        return
    try:
        ray.init(args.address, runtime_env=runtime_env)
    except ConnectionError as error:
        sys.exit(f"{error} Check --address.")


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
def train(data: dict[str, Split], args: Namespace, report: Callable[[dict], None]) -> dict:
    """An ordinary Horovod job. It uses no files, because a worker may not see your disk.

    `report` sends an epoch's metrics to the driver at once, so that they outlive a failure.
    """
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    training = [torch.tensor(array) for array in data["train"]]
    validation = [torch.tensor(array, device=device) for array in data["t10k"]]
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)

    # Horovod 3/5: scale the learning rate.
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    history = []
    for epoch in range(args.epochs):
        train_loss = train_epoch(model, optimizer, training, args.batch_size, epoch)
        metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
        history.append(metrics | score_on(model, *validation))
        check_metrics(history[-1])  # exits if the loss is not finite
        if hvd.rank() == 0:
            report(history[-1])
    guards.check_replicas(weights_of(model))
    # The driver gets every rank's result and may have no GPU, so send one copy, on the CPU.
    return {"history": history, "weights": model.cpu().state_dict()} if hvd.rank() == 0 else {}


def train_epoch(
    model: nn.Module, optimizer: Optimizer, data: list, batch_size: int, epoch: int
) -> float:
    """Train for one epoch. Return the mean loss over all ranks."""
    device = next(model.parameters()).device
    images, labels = data
    losses = []
    for batch in shard(len(labels), batch_size, epoch):
        optimizer.zero_grad()
        loss = cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return hvd.allreduce(torch.stack(losses).mean(), name="loss").item()


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--address", help="address of a Ray cluster, or auto; None starts a local Ray")
    add("--num-proc", type=int, default=2, help="ranks to start. `hvdbook run` sets it from -np")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=20, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.05, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "num_proc")
    require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
