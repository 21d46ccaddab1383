"""Preemption: on SIGTERM all ranks save at one step, and a resume goes on in mid-epoch.

    hvdbook run pytorch_preemption --no-cuda --output-dir runs/preempted --resume

Stop it with Ctrl-C or SIGTERM as often as you like, and give the same command again. It ends as an
unbroken run does, at about 92% on the shipped sample. The pattern is in train.
"""

from __future__ import annotations

import gzip
import json
import math
import os
import signal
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
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

Split = tuple[np.ndarray, np.ndarray]  # images and labels
CHECKPOINT, FORMAT = "checkpoint.pt", 1


def train(model: nn.Module, optimizer: Optimizer, at: dict, args: Namespace) -> None:
    """`at` says where the job is: its finished epochs, and the samples and loss of this one."""
    device = next(model.parameters()).device
    data = [torch.from_numpy(array).to(device) for array in load_digits("train")]
    # The handler only takes note. It runs at any line, and at another step on each rank.
    signalled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signalled.append(number))

    while (epoch := len(at["history"])) < args.epochs:
        while at["done"] < len(data[1]):
            mine, taken = next_batch(len(data[1]), args.batch_size, epoch, at["done"])
            loss = take_step(model, optimizer, [array[mine] for array in data], args.batch_size)
            # Horovod: vote at every step. A signal to any one rank stops them all at this one.
            votes = torch.tensor([loss, len(signalled)], dtype=torch.float64)
            loss, stop = hvd.allreduce(votes, op=hvd.Sum, name="votes").tolist()
            at.update(done=at["done"] + taken, loss=at["loss"] + loss)
            if stop:
                save_checkpoint(args.output_dir, model, optimizer, at)
                if hvd.rank() == 0:
                    print(f"Saved {at['done']} samples into epoch {epoch + 1}.", flush=True)
                hvd.barrier()  # Horovod: when one rank exits, the launcher soon kills the rest
                sys.exit(128 + signal.SIGTERM)  # not 0, or the job would look finished

        save_checkpoint(args.output_dir, model, optimizer, at)  # scoring may outlast a warning
        metrics = {"epoch": epoch + 1, "world_size": hvd.size()}
        metrics |= {"train_loss": at["loss"] / at["done"]} | score(model, device)
        at.update(history=[*at["history"], metrics], done=0, loss=0.0)
        save_checkpoint(args.output_dir, model, optimizer, at)


def save_checkpoint(folder: Path, model: nn.Module, optimizer: Optimizer, at: dict) -> None:
    """Written aside, then renamed: a kill at any moment leaves a whole checkpoint."""
    if not all(weight.isfinite().all() for weight in model.parameters()):
        sys.exit("The weights are not finite. The last checkpoint stands. Lower --lr.")
    if hvd.rank() != 0:  # Horovod: the ranks are equal, so one saves for all
        return
    state = {"model": model.state_dict(), "optimizer": momentum_of(optimizer), "at": at}
    with (draft := folder / f"partial-{CHECKPOINT}").open("wb") as file:
        torch.save({"format": FORMAT, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / CHECKPOINT)
    for metrics in at["history"][-1:]:
        log_epoch(folder, metrics)


def load_checkpoint(folder: Path, model: nn.Module) -> tuple[dict, dict]:
    """Returns the optimizer's state, and where the job is."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / CHECKPOINT).exists():
        print(f"No checkpoint in {folder}, so starting afresh.", flush=True)
        return {}, {"history": [], "done": 0, "loss": 0.0}
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] != FORMAT:
            raise ValueError(f"its format is {saved['format']}, and this script reads {FORMAT}")
        model.load_state_dict(saved["model"])
        at = saved["at"]
    except Exception as error:  # a damaged file can raise anything
        sys.exit(f"Cannot use {path}: {error}. Mend that, or change --output-dir.")
    for metrics in at["history"]:  # a kill may have come between checkpoint and metrics
        log_epoch(folder, metrics)
    print(f"Resuming {at['done']} samples into epoch {len(at['history']) + 1}.", flush=True)
    return saved["optimizer"], at


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Horovod: rank 0 alone reads the checkpoint, so only its host needs the folder.
    saved = load_checkpoint(args.output_dir, model) if hvd.rank() == 0 else None
    momentum, at = hvd.broadcast_object(saved, root_rank=0, name="saved")
    optimizer.load_state_dict({**optimizer.state_dict(), "state": momentum})
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    train(model, optimizer, at, args)
    check_replicas(weight.detach().cpu().numpy() for weight in model.parameters())


def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--resume", action="store_true", help="go on from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="for the checkpoint and metrics.jsonl")
    add("--epochs", type=int, default=30, help="in all, with those before a resume")
    add("--batch-size", type=int, default=64, help="per process")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    used = any((args.output_dir / name).exists() for name in (CHECKPOINT, "metrics.jsonl"))
    if used and not args.resume:
        parser.error(f"{args.output_dir} holds a run already. Add --resume, or change the folder.")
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
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
