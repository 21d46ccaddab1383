# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: One process (pytorch)
#     language: python
#     name: hvdbook-pytorch-single
# ---

# %% [markdown]
# # Repair a broken script with `check`
#
# You have inherited a Horovod script. It runs, and its loss falls. Is it right? `hvdbook check`
# runs a script on two ranks, compares what the ranks do, and names each mistake. In this notebook
# you read one of its reports, and then repair two scripts yourself.
#
# This notebook is always one process, because `check` starts the ranks itself. Open
# `repair_with_check.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
# ```

# %% [markdown]
# ## The set-up
#
# The scripts share a small module with the model and the data. The function `check` saves a script
# in a temporary folder, and runs `hvdbook check` on it, as you would in a terminal. Each check
# takes 10 to 20 seconds.

# %%
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import horovod.torch as hvd

PROBLEM = """\
import torch

torch.set_num_threads(1)
points = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
data = torch.utils.data.TensorDataset(points, (points.sum(1) > 0).long())


def build_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(8, 2)


def loss_of(model, batch):
    inputs, labels = batch
    return torch.nn.functional.cross_entropy(model(inputs), labels)
"""


def check(script: str) -> str:
    """Returns the report of `hvdbook check` on a script with this text."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "problem.py").write_text(PROBLEM)
        Path(folder, "train.py").write_text(script)
        # `hvdbook lab` and `hvdbook run` say in which folder the Cookbook is.
        cookbook = Path(os.getenv("HVDBOOK_FOLDER", ".."), "hvdbook").resolve()
        Path(folder, "hvdbook").symlink_to(cookbook)
        command = [sys.executable, "-m", "hvdbook", "check", "train.py", "--use-env", sys.prefix]
        report = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True).stdout
    return re.sub("Your files were .*\\n", "", report)  # this line depends on the machine


print("The scripts will run on this Python's Horovod. It has Gloo:", hvd.gloo_built())

# %% [markdown]
# ## Read a report
#
# This script has one mistake. Try to find it by reading, before you run the check.

# %%
INHERITED = """\
import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, DistributedSampler

from problem import build_model, data, loss_of

hvd.init()
model = build_model(seed=hvd.rank())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
loader = DataLoader(data, batch_size=16, sampler=sampler, drop_last=True)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
"""
print(check(INHERITED), end="")

# %% [markdown]
# A report has three parts. It first lists what it checked and found to be right, and then what it
# could not check. The findings come last, each with its cause and its fix.
#
# Here the ranks never start from the same weights. We add the broadcast that the report asks for,
# just before the data is set up, and check again.

# %%
BROADCAST = "hvd.broadcast_parameters(model.state_dict(), root_rank=0)\n"
print(check(INHERITED.replace("sampler = ", BROADCAST + "sampler = ")), end="")

# %% [markdown]
# Always check again after a fix, because one mistake can hide another. A clean report is strong
# evidence, but it is not a proof. For example, `check` [cannot
# see](../docs/how-to/check.md#what-it-cannot-see) a mistake that comes after it has stopped.

# %% [markdown]
# ## Exercises
#
# Each exercise has a cell for your answer, a cell that checks it, and a folded solution. Edit the
# answer, run it, and then run the check. Your answer is the text of a script. The check prints the
# findings, and passes when there are none.


# %%
def verdict(script: str, must_keep: str) -> None:
    report = check(script)
    if not report.endswith("0 error(s), 0 warning(s).\n"):
        findings = re.search(r"(?ms)^(ERROR|WARNING).*", report)
        print(f"Not yet.\n\n{findings[0] if findings else report}", end="")
    elif must_keep not in script:
        print(f"Not yet. The script must still call {must_keep}.")
    else:
        print("Correct.")


# %% [markdown]
# ### Exercise 1: two mistakes
#
# Repair this script. It must still save the model.

# %% tags=["answer"]
FIRST = """\
import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, DistributedSampler

from problem import build_model, data, loss_of

hvd.init()
model = build_model(seed=hvd.rank())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=0)
loader = DataLoader(data, batch_size=16, sampler=sampler, drop_last=True)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

torch.save(model.state_dict(), "model.pt")
"""

# %% tags=["check"]
verdict(FIRST, must_keep="torch.save")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# FIRST = """\
# import horovod.torch as hvd
# import torch
# from torch.utils.data import DataLoader, DistributedSampler
#
# from problem import build_model, data, loss_of
#
# hvd.init()
# model = build_model(seed=hvd.rank())
# optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size())
# optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
# hvd.broadcast_parameters(model.state_dict(), root_rank=0)
# sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
# loader = DataLoader(data, batch_size=16, sampler=sampler, drop_last=True)
#
# for epoch in range(3):
#     sampler.set_epoch(epoch)
#     for batch in loader:
#         optimizer.zero_grad()
#         loss_of(model, batch).backward()
#         optimizer.step()
#
# if hvd.rank() == 0:
#     torch.save(model.state_dict(), "model.pt")
# """
# ```
#
# Every rank took the shard of rank 0, so the second rank added nothing. Every rank also wrote the
# same file, which can corrupt it.
#
# </details>

# %% [markdown]
# ### Exercise 2: too much on rank 0
#
# The author of this script knew that only rank 0 should save. Repair it. It must still lower the
# learning rate after each epoch.

# %% tags=["answer"]
SECOND = """\
import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, DistributedSampler

from problem import build_model, data, loss_of

hvd.init()
model = build_model(seed=hvd.rank())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
loader = DataLoader(data, batch_size=16, sampler=sampler, drop_last=True)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    if hvd.rank() == 0:
        scheduler.step()
        torch.save(model.state_dict(), "model.pt")
"""

# %% tags=["check"]
verdict(SECOND, must_keep="scheduler.step()")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# SECOND = """\
# import horovod.torch as hvd
# import torch
# from torch.utils.data import DataLoader, DistributedSampler
#
# from problem import build_model, data, loss_of
#
# hvd.init()
# model = build_model(seed=hvd.rank())
# optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size())
# optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
# hvd.broadcast_parameters(model.state_dict(), root_rank=0)
# scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
# sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
# loader = DataLoader(data, batch_size=16, sampler=sampler, drop_last=True)
#
# for epoch in range(3):
#     sampler.set_epoch(epoch)
#     for batch in loader:
#         optimizer.zero_grad()
#         loss_of(model, batch).backward()
#         optimizer.step()
#     scheduler.step()
#     if hvd.rank() == 0:
#         torch.save(model.state_dict(), "model.pt")
# """
# ```
#
# Horovod averages the gradients, but each rank applies its own learning rate to them. Whatever
# changes the training must happen on all ranks.
#
# </details>

# %% [markdown]
# ## Next
#
# Run `check` on [a script that you have](../docs/tutorials/bring-your-own.md), or [start one from
# a template](../docs/tutorials/your-own.md).
