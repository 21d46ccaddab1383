"""Horovod on Spark: each task starts a rank, which runs an ordinary training function.

    python3 -m hvdbook run pytorch_spark --no-cuda

Expect about 93% on the shipped sample. It needs Java 17 or later, and the first run installs
PySpark. The script starts Spark on this machine, unless --master names a cluster. The pattern is in
launch.
"""

from __future__ import annotations

import os
import shutil
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cloudpickle
import horovod.spark
import horovod.torch as hvd
import numpy as np
import torch
from horovod.runner.common.util.timeout import TimeoutException
from pyspark.sql import SparkSession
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


# ---- Spark ----
def launch(data: dict[str, Split], args: Namespace) -> dict:
    """Run the job, and return rank 0's result. This process is the driver, and not a rank."""
    # Horovod: send what train uses of hvd_utils with it. A rank is a new process, which does not
    # see the files of Spark's addPyFile.
    cloudpickle.register_pickle_by_value(hvd_utils)
    spark = start_spark(args)
    try:
        results = horovod.spark.run(
            driver.in_a_worker,
            args=(train, data, args, driver.print_metrics),
            num_proc=args.num_proc,
            use_gloo=True,  # Horovod: a build with MPI would otherwise use MPI
            start_timeout=args.start_timeout,
            stdout=driver.RanksOutput(args.output_dir),  # otherwise it stays in the executors' logs
            stderr=sys.stderr,
        )
    except TimeoutException:
        sys.exit(f"Spark cannot schedule {args.num_proc} ranks at once. Ask for fewer.")
    finally:
        spark.stop()
    return results[0]


def start_spark(args: Namespace) -> SparkSession:
    if not (shutil.which("java") or os.getenv("JAVA_HOME")):
        sys.exit("Spark needs Java 17 or later. On Debian: sudo apt install default-jre-headless")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # the tasks need this Python's Horovod
    builder = SparkSession.builder.appName("pytorch_spark")
    builder = builder.config("spark.ui.showConsoleProgress", False)
    if args.master:
        return builder.master(args.master).getOrCreate()
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"  # keep a local Spark on the loopback interface
    # Horovod: all ranks must run at once. With fewer slots than ranks, the job would deadlock.
    builder = builder.master(f"local[{args.num_proc}]")
    return builder.config("spark.ui.enabled", False).getOrCreate()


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
    add("--master", help="URL of a Spark cluster; None starts a local Spark")
    add("--start-timeout", type=int, default=120, help="seconds to wait for a slot for each rank")
    add("--num-proc", type=int, default=2, help="ranks to start. `hvdbook run` sets it from -np")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=20, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.05, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "num_proc", "start_timeout")
    require_new_folder(parser, args, "model.pt")
    return args


if __name__ == "__main__":
    main()
