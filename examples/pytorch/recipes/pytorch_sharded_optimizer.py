"""A sharded optimizer: each rank keeps AdamW's state for a slice of the weights.

    python3 -m hvdbook run pytorch_sharded_optimizer --no-cuda

Expect about 94% on the shipped sample, and optimizer_megabytes to fall as -np grows. With --resume,
a run continues on any number of ranks. The pattern is in ShardedAdamW.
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
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import AdamW

from hvd_utils import flags, formats, guards, ranks, recipes
from hvd_utils.files import using
from hvd_utils.pytorch.files import read_torch, save_torch
from hvd_utils.pytorch.recipes import load_tensors, pin_device, score_on
from hvd_utils.pytorch.training import restore_optimizer, weights_of

CHECKPOINT = "checkpoint.pt"
MOMENTS = ("exp_avg", "exp_avg_sq")  # what AdamW keeps for each weight
BUCKET = 2**21  # the maximum number of weights in one collective


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    training = load_tensors("train", device)
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model(args.width).to(device)

    # Horovod 4/5: average gradients. This optimizer does it in its step.
    optimizer = ShardedAdamW(model, args.lr, args.clip)
    epochs_done = resume(folder, model, optimizer)
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    for epoch in range(epochs_done, args.epochs):
        train_loss = train(model, optimizer, training, args.batch_size, epoch)
        metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
        metrics |= score_on(model, *validation)
        metrics["optimizer_megabytes"] = optimizer.megabytes()
        save_checkpoint(folder, model, optimizer, metrics)
    guards.check_replicas(weights_of(model))


# ---- Model ----
def build_model(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


class ShardedAdamW:
    """Replaces hvd.DistributedOptimizer, which would keep the whole state on every rank."""

    def __init__(self, model: nn.Module, lr: float, clip: float):
        # All weights become views of one vector, and all gradients views of another.
        parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self.weights = parameters_to_vector(parameters).detach()
        vector_to_parameters(self.weights, parameters)
        self.gradients = torch.zeros_like(self.weights)
        pieces = self.gradients.split([weight.numel() for weight in parameters])
        for weight, piece in zip(parameters, pieces):
            weight.grad = piece.view_as(weight)

        # The optimizer sees only this rank's slice of each bucket.
        self.mine = []
        for weights, gradients in zip(buckets(self.weights), buckets(self.gradients)):
            self.mine.append(nn.Parameter(slices(weights)[hvd.rank()]))
            self.mine[-1].grad = slices(gradients)[hvd.rank()]
        self.adamw = AdamW(self.mine, lr)
        self.clip = clip

    def zero_grad(self) -> None:
        self.gradients.zero_()  # in place, because model.zero_grad() would drop the views

    @torch.no_grad()
    def step(self) -> None:
        # Horovod: the first half of an allreduce. Each rank gets the average of its own slices.
        for number, bucket in enumerate(buckets(self.gradients)):
            average = hvd.reducescatter(bucket, op=hvd.Average, name=f"gradients.{number}")
            self.mine[number].grad.copy_(average)

        # Horovod: clip by the norm of the whole gradient, which no rank has.
        squares = sum(mine.grad.square().sum() for mine in self.mine)
        squares = hvd.allreduce(squares, op=hvd.Sum, name="norm")
        factor = (self.clip / squares.sqrt()).clamp(max=1)
        for mine in self.mine:
            mine.grad.mul_(factor)
        self.adamw.step()

        # Horovod: the second half of an allreduce, but on the updated weights, not the gradients.
        for number, bucket in enumerate(buckets(self.weights)):
            bucket.copy_(hvd.allgather(self.mine[number], name=f"weights.{number}"))

    def moments(self, name: str) -> list[Tensor]:
        """This rank's slices of one of AdamW's two moments."""
        return [self.adamw.state[mine][name] for mine in self.mine]

    def megabytes(self) -> float:
        """The size of the optimizer state on this rank."""
        return sum(moment.nbytes for name in MOMENTS for moment in self.moments(name)) / 1e6


def buckets(vector: Tensor) -> tuple[Tensor, ...]:
    """Horovod: a collective copies its tensor, so sending it whole would undo the memory saving."""
    return vector.tensor_split(math.ceil(len(vector) / BUCKET))


def slices(bucket: Tensor) -> tuple[Tensor, ...]:
    """One slice per rank. Horovod: as in reducescatter, the first ranks get any remainder."""
    return bucket.tensor_split(hvd.size())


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
def train(
    model: nn.Module, optimizer: ShardedAdamW, data: list[Tensor], batch_size: int, epoch: int
) -> float:
    """Train for one epoch. Return the mean loss over all ranks."""
    images, labels = data
    losses = []
    for batch in shard(len(labels), batch_size, epoch):
        optimizer.zero_grad()
        loss = cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return hvd.allreduce(torch.stack(losses).mean(), name="loss").item()


# ---- Checkpoints ----
def gather_state(optimizer: ShardedAdamW) -> dict:
    """Collect the unsharded optimizer state on rank 0. All ranks must call this."""
    whole = {"step": optimizer.adamw.state[optimizer.mine[0]]["step"]}
    for name in MOMENTS:
        gathered = []
        for moment in optimizer.moments(name):
            # Horovod: send to rank 0's CPU only. An allgather would use memory on every rank.
            splits = [len(moment)] + [0] * (hvd.size() - 1)
            bucket, _ = hvd.alltoall(moment.cpu(), splits, name="gather")
            gathered.append(bucket)
        whole[name] = torch.cat(gathered)
    return whole


def scatter_state(optimizer: ShardedAdamW, whole: dict) -> None:
    """Shard rank 0's full state over any number of ranks. This reverses gather_state."""
    step = hvd.broadcast_object(whole.get("step"), root_rank=0, name="step")
    state = {number: {"step": step.clone()} for number in range(len(optimizer.mine))}
    nothing = torch.empty(0, dtype=optimizer.weights.dtype)
    for name in MOMENTS:
        for number in state:
            bucket = buckets(whole[name])[number] if hvd.rank() == 0 else nothing
            splits = [len(piece) for piece in slices(bucket)]
            state[number][name], _ = hvd.alltoall(bucket, splits, name="scatter")
    restore_optimizer(optimizer.adamw, state)


def save_checkpoint(folder: Path, model: nn.Module, optimizer: ShardedAdamW, metrics: dict) -> None:
    if not math.isfinite(metrics["val_loss"]):
        sys.exit("The loss is not finite. The last checkpoint is kept. Lower --lr.")
    state = gather_state(optimizer)  # Horovod: a collective, so it comes before the `if`
    if hvd.rank() == 0:
        content = {"format": formats.FORMAT, "model": model.state_dict(), "optimizer": state}
        content["metrics"] = metrics
        save_torch(content, folder / CHECKPOINT, checksum=True)
        recipes.log_epoch(folder, metrics)


def resume(folder: Path, model: nn.Module, optimizer: ShardedAdamW) -> int:
    """Return the number of finished epochs. Horovod: only rank 0 reads the checkpoint."""
    path = folder / CHECKPOINT
    whole: dict = {}

    def load() -> int:
        if not path.exists():
            ranks.log(f"No checkpoint in {folder}, so starting afresh.")
            return 0
        with using(path, "Resume the same model, or change --output-dir."):
            saved = read_torch(path)
            formats.check_resumable(path, saved)
            model.load_state_dict(saved["model"])
            whole.update(saved["optimizer"])
        recipes.log_epoch(folder, saved["metrics"])  # the job may have died before logging these
        return saved["metrics"]["epoch"]

    epochs_done = ranks.on_rank_0(load, "saved")
    if epochs_done:
        scatter_state(optimizer, whole)
        ranks.log(f"Resuming after epoch {epochs_done}.")
    return epochs_done


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--width", type=int, default=1024, help="size of the two hidden layers")
    add("--clip", type=float, default=1.0, help="maximum norm of the averaged gradient")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint and metrics.jsonl")
    add("--epochs", type=int, default=8, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.001, help="the learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "width", "clip")
    recipes.require_new_folder_or_resume(parser, args, CHECKPOINT)
    return args


if __name__ == "__main__":
    main()
