"""Runs one column of the table in docs/reference/ddp.md, on each of two ranks.

It reads each row's code from cells.json, and writes what that gave to RANK.json.
"""

import json
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

CELLS = json.loads(Path("cells.json").read_text())
IS_DDP = "RANK" in os.environ
RANK = int(os.environ["RANK" if IS_DDP else "HOROVOD_RANK"])
NAMES = {  # what the cells use, and do not define
    "os": os,
    "torch": torch,
    "nn": nn,
    "DistributedDataParallel": DistributedDataParallel,
    "fp16_compress_hook": fp16_compress_hook,
}


def run(job, **names):
    """Returns the variables as the cell has left them."""
    names = NAMES | names
    exec(CELLS[job], names)
    return names


def value_of(job, **names):
    return eval(CELLS[job], NAMES | names)


def mine():
    return torch.tensor([1.0, 2.0]) * 10**RANK


def collective(job, result, **names):
    return run(job, x=mine(), **names)[result].tolist()


class Training:
    """One weight, whose gradient is the batch. A step subtracts that gradient."""

    def __init__(self, weight=0):
        self.model = nn.Linear(1, 1, bias=False)
        self.model.register_buffer("statistic", torch.zeros(1))
        self.weight = nn.init.constant_(self.model.weight, weight)
        self.opt = torch.optim.SGD([self.weight], lr=1)
        self.gradients = []

    def follow(self, job, **names):
        names = run(job, model=self.model, opt=self.opt, backward=self.backward, **names)
        self.model, self.opt = names["model"], names["opt"]
        return self

    def wrap_if_ddp(self):
        """For a row in which Horovod's cell has the wrapper, and DDP's needs it before."""
        return self.follow("Average gradients") if IS_DDP else self

    def backward(self, batch):
        self.model(torch.tensor([float(batch)])).backward()
        self.gradients.append(self.weight.grad.item())

    def step(self, batch):
        self.opt.zero_grad()
        self.backward(batch)
        self.opt.step()
        return self.weight.item()


def start():
    training = Training(weight=RANK + 7).follow("Average gradients")
    return training.follow("Start from rank 0's weights").weight.item()


def accumulate():
    training = Training().wrap_if_ddp()
    training.follow("Accumulate two batches", a=RANK + 1, b=10 * (RANK + 1))
    training.opt.step()
    return [training.gradients[0], training.weight.item()]


def compress():
    training = Training().wrap_if_ddp().follow("Compress gradients")
    return training.step(RANK + 1 + 2**-12)  # float16 has no room for the fraction


def uneven():
    training = Training().follow("Average gradients")

    def train():
        for _ in range(3 if RANK else 1):
            training.step(RANK + 1)

    return training.follow("Uneven inputs", train=train, busiest=1).weight.item()


def batch_norm():
    layer = value_of("BatchNorm over all ranks", channels=1)
    try:
        return layer(mine().view(2, 1)).flatten().tolist()
    except ValueError as error:
        return str(error)


def barrier():
    if RANK == 1:
        time.sleep(0.5)
        Path("arrived").touch()
    run("Barrier")
    return Path("arrived").exists()


def group_of_rank_1():
    group = run("Make a group", ranks=[1])["group"]
    return collective("Sum in a group", "x", group=group) if RANK == 1 else None


def group_of_both():
    group = NAMES["dist"].group.WORLD if IS_DDP else NAMES["hvd"].global_process_set
    return collective("Sum in a group", "x", group=group)


def buffer_after_a_step():
    training = Training().follow("Average gradients")
    (buffer,) = training.model.buffers()
    buffer.fill_(RANK + 7)
    training.step(1)
    return buffer.item()


def gathered_has_a_gradient():
    x = mine().requires_grad_()
    return run("Gather", x=x, parts=[torch.empty(2), torch.empty(2)])["y"].requires_grad


def main():
    exec(CELLS["Init"], NAMES)
    rows = {
        "Rank": value_of("Rank"),
        "World size": value_of("World size"),
        "Local rank": value_of("Local rank"),
        "Average gradients": Training().follow("Average gradients").step(RANK + 1),
        "Start from rank 0's weights": start(),
        "Accumulate two batches": accumulate(),
        "Compress gradients": compress(),
        "Uneven inputs": uneven(),
        "BatchNorm over all ranks": batch_norm(),
        "Sum, in place": collective("Sum, in place", "x"),
        "Mean, as a new tensor": [collective("Mean, as a new tensor", name) for name in "xy"],
        "Gather": collective("Gather", "y", parts=[torch.empty(2), torch.empty(2)]),
        "Broadcast": collective("Broadcast", "x"),
        "All to all": collective("All to all", "y", y=torch.empty(2)),
        "Sum and scatter": collective("Sum and scatter", "y", y=torch.empty(1)),
        "Gather objects": run("Gather objects", item=f"of {RANK}", items=[None, None])["items"],
        "Broadcast an object": run("Broadcast an object", item=f"of {RANK}")["item"],
        "Barrier": barrier(),
        "Make a group": group_of_rank_1(),
        "Sum in a group": group_of_both(),
    }
    differences = {
        "wrapped weight": Training(weight=RANK + 7).follow("Average gradients").weight.item(),
        "buffer": buffer_after_a_step(),
        "has a gradient": gathered_has_a_gradient(),
    }
    Path(f"{RANK}.json").write_text(json.dumps(rows | differences))
    if IS_DDP:
        NAMES["dist"].destroy_process_group()


main()
