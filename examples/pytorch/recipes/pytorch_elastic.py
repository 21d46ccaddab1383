"""An elastic job: workers leave and arrive, and training continues from the last commit.

    python3 -m hvdbook run pytorch_elastic --no-cuda -np 3

Each worker prints its process id. Kill one, and the others finish the job. Expect about 92% on the
shipped sample. The pattern is in main, train and commit.
"""

from __future__ import annotations

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HostsUpdatedInterrupt
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from hvd_utils import flags, guards
from hvd_utils.elastic import check_workers, claim_gpu, write_results
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import load_tensors, momentum_of, pin_device, score_on
from hvd_utils.pytorch.training import weights_of


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda, claim_gpu)  # Horovod 2/5: pin the device.
    training = load_tensors("train", device)
    validation = load_tensors("t10k", device)
    torch.manual_seed(hvd.rank())
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=args.wd)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Horovod: the state holds the optimizer's momentum, not the optimizer itself. To sync an
    # optimizer, stock Horovod takes an extra step on each new worker, and with weight decay that
    # step changes the weights.
    state = hvd.elastic.TorchState(
        model,
        momentum={},
        history=[],  # the metrics of each finished epoch
        done=0,  # samples done in this epoch
        loss=0.0,  # the summed loss of those samples
        folder=args.output_dir,
    )
    # Horovod: call no collective before train, or new workers will deadlock.
    train(state, optimizer, training, validation, args)


# ---- Model ----
def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def save_model(state: hvd.elastic.TorchState) -> None:
    """Any worker may become rank 0, so everything that is written comes from the state."""
    save_torch(state.model.state_dict(), state.folder / "model.pt")


# ---- Data ----
def next_batch(count: int, batch_size: int, epoch: int, done: int) -> tuple[np.ndarray, int]:
    """This rank's next samples, and the size of the global batch. The last one may be short."""
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batch = order[done : done + hvd.size() * batch_size]
    return global_batch[hvd.rank() :: hvd.size()], len(global_batch)


# ---- Training ----
@hvd.elastic.run  # Horovod 5/5: broadcast. This restarts from rank 0's state if workers change.
def train(
    state: hvd.elastic.TorchState,
    optimizer: Optimizer,
    training: list,
    validation: list,
    args: Namespace,
) -> None:
    state.save()  # Horovod: or a stock build's new worker can roll back to its random weights
    optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state.momentum)})
    # Horovod 3/5: scale the learning rate. The number of workers may have changed.
    for group in optimizer.param_groups:
        group["lr"] = args.lr * hvd.size()
    check_workers(state, "model.pt")  # exits if the folder holds another run
    write_results(state, save_model)  # the last rank 0 may have left after a commit, before writing

    images, labels = training
    while len(state.history) < args.epochs:
        epoch = len(state.history)
        loss = 0.0
        for _ in range(args.commit_interval):
            # Horovod: the state counts samples, not steps, so it holds for any number of workers.
            mine, taken = next_batch(len(labels), args.batch_size, epoch, state.done)
            loss += take_step(state.model, optimizer, [images[mine], labels[mine]], args.batch_size)
            state.done += taken
            if state.done == len(labels):
                break
        state.loss += hvd.allreduce(torch.tensor(loss), op=hvd.Sum, name="loss").item()
        epoch_has_ended = state.done == len(labels)
        if epoch_has_ended:
            end_epoch(state, validation)
        state.momentum = momentum_of(optimizer)
        commit(state)
        if epoch_has_ended:
            write_results(state, save_model)
    guards.check_replicas(weights_of(state.model))


def take_step(model: nn.Module, optimizer: Optimizer, batch: list, batch_size: int) -> float:
    """Take one optimizer step. Return this rank's summed loss."""
    images, labels = batch
    optimizer.zero_grad()
    loss = cross_entropy(model(images), labels, reduction="sum")
    (loss / batch_size).backward()  # not the mean, so that a short batch counts for less
    optimizer.step()
    return loss.item()


def commit(state: hvd.elastic.TorchState) -> None:
    """Horovod: a failure rolls back to the last commit, and new workers join at a commit."""
    try:
        state.commit()
    except HostsUpdatedInterrupt:  # always sync, as a new worker may have replaced an old one
        raise HostsUpdatedInterrupt(skip_sync=False) from None


def end_epoch(state: hvd.elastic.TorchState, validation: list) -> None:
    metrics = {
        "epoch": len(state.history) + 1,
        "world_size": hvd.size(),
        "train_loss": state.loss / state.done,
        **score_on(state.model, *validation),
    }
    state.history = [*state.history, metrics]  # a new list: the last commit holds the old one
    state.done = 0
    state.loss = 0.0


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--commit-interval", type=int, default=10, help="steps between commits")
    add("--wd", type=float, default=1e-4, help="weight decay")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=30, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "commit_interval")
    return args


if __name__ == "__main__":
    main()
