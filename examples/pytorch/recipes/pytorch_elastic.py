"""An elastic job: workers leave and arrive, and training goes on from the last commit.

    hvdbook run pytorch_elastic --no-cuda -np 3

Each worker prints its process id: kill one, and the others finish the job. Expect about 92% on the
shipped sample. The pattern is in train and main.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import copy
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
from horovod.common.exceptions import HostsUpdatedInterrupt
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

Split = tuple[np.ndarray, np.ndarray]  # images and labels


@hvd.elastic.run  # Horovod: called again, with rank 0's state, whenever the workers change
def train(state: hvd.elastic.TorchState, optimizer: Optimizer, data: list, args: Namespace) -> None:
    # Horovod: only a stock build needs this, or a new worker falls back to its random weights.
    # mark: first-save
    state.save()
    optimizer.load_state_dict({**optimizer.state_dict(), "state": copy.deepcopy(state.momentum)})
    for group in optimizer.param_groups:
        group["lr"] = args.lr * hvd.size()  # Horovod: rank and size have changed
    device = data[0].device
    check_workers(state, device)

    while (epoch := len(state.history)) < args.epochs:
        loss = 0.0
        for _ in range(args.commit_interval):
            # Horovod: the state counts samples, not steps, so it holds at any number of workers.
            mine, taken = next_batch(len(data[1]), args.batch_size, epoch, state.done)
            loss += take_step(state.model, optimizer, [a[mine] for a in data], args.batch_size)
            state.done += taken
            if ended := state.done == len(data[1]):
                break
        state.loss += hvd.allreduce(torch.tensor(loss), op=hvd.Sum, name="loss").item()
        if ended:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size()}
            metrics |= {"train_loss": state.loss / state.done} | score(state.model, device)
            # A new list: the last commit holds the old one itself, not a copy.
            state.history, state.done, state.loss = [*state.history, metrics], 0, 0.0
        state.momentum = momentum_of(optimizer)
        try:
            state.commit()  # Horovod: where a failure falls back to, and where new workers come in
        except HostsUpdatedInterrupt:  # always sync: one may come in the place of one that left
            raise HostsUpdatedInterrupt(skip_sync=False) from None
        if ended:
            write_results(state)
    check_replicas(weight.detach().cpu().numpy() for weight in state.model.parameters())


def write_results(state: hvd.elastic.TorchState) -> None:
    """Any worker may become rank 0, so all that it writes comes from the state."""
    if state.history and not math.isfinite(state.history[-1]["val_loss"]):
        sys.exit("The loss is not finite. Lower --lr.")  # on all, or the rest would carry on
    if state.history and hvd.rank() == 0:
        for metrics in state.history:
            log_epoch(state.folder, metrics)
        torch.save(state.model.state_dict(), state.folder / "partial-model.pt")
        (state.folder / "partial-model.pt").replace(state.folder / "model.pt")


def check_workers(state: hvd.elastic.TorchState, device: torch.device) -> None:
    """A worker that exits alone is simply left out, so all must agree to end the job."""
    used = not state.history and (state.folder / "metrics.jsonl").exists()
    if any(hvd.allgather_object(used, name="used")):
        why = "an earlier job's, or this one's if all who held its state have gone"
        sys.exit(f"{state.folder} holds a run already: {why}. Change --output-dir.")
    seat = os.uname().nodename, os.getenv("CUDA_VISIBLE_DEVICES"), device.index
    if len(set(hvd.allgather_object(seat, name="seat"))) < hvd.size() and device.type == "cuda":
        sys.exit("Two workers share a GPU. On one machine, pass --no-cuda.")
    print(f"Process {os.getpid()} is rank {hvd.rank()} of {hvd.size()}.", flush=True)
    write_results(state)  # the last rank 0 may have left between a commit and its writing


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    data = [torch.from_numpy(array).to(device) for array in load_digits("train")]
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=args.wd)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Horovod: the state gets the optimizer's momentum, and not the optimizer itself. To send
    # that, it would take a stray step on each new worker, which weight decay makes a real one.
    progress = {"history": [], "done": 0, "loss": 0.0, "folder": args.output_dir}
    state = hvd.elastic.TorchState(model, momentum={}, **progress)
    train(state, optimizer, data, args)  # Horovod: no collective before it; new workers would hang


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--commit-interval", type=int, default=10, help="steps between commits")
    add("--wd", type=float, default=1e-4, help="weight decay")
    add("--output-dir", type=Path, default=run, help="for metrics.jsonl and the model")
    add("--epochs", type=int, default=30, help="passes over the data")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr", "commit_interval"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if not args.wd >= 0:
        parser.error("--wd must be 0 or more")
    return args


# ---- The same in the other recipes ----
def next_batch(count: int, batch_size: int, epoch: int, done: int) -> tuple[np.ndarray, int]:
    """This rank's next samples, and how many all ranks take. An epoch's last step may be short."""
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    whole = order[done : done + hvd.size() * batch_size]
    return whole[hvd.rank() :: hvd.size()], len(whole)


def take_step(model: nn.Module, optimizer: Optimizer, batch: list, batch_size: int) -> float:
    """Returns this rank's summed loss."""
    images, labels = batch
    optimizer.zero_grad()
    loss = cross_entropy(model(images), labels, reduction="sum")
    (loss / batch_size).backward()  # not the mean: a short batch must count for less
    optimizer.step()
    return loss.item()


def momentum_of(optimizer: Optimizer) -> dict:
    """A copy of the optimizer's state, on the CPU."""
    state = optimizer.state_dict()["state"]
    return {n: {k: v.to("cpu", copy=True) for k, v in each.items()} for n, each in state.items()}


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


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def score(model: nn.Module, device: torch.device) -> dict:
    """On all the validation data, as the sample is small. The skeletons share it out."""
    images, labels = (torch.from_numpy(array).to(device) for array in load_digits("t10k"))
    logits = model.eval()(images)
    model.train()
    right = (logits.argmax(1) == labels).sum().item()
    return {"val_loss": cross_entropy(logits, labels).item(), "val_accuracy": right / len(labels)}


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
