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
#     display_name: Horovod (pytorch)
#     language: python
#     name: hvdbook-pytorch
# ---

# %% [markdown]
# # Collectives, on numbers small enough to check by eye
#
# Horovod starts several copies of one program, and gives them a few ways to talk. Each is a
# *collective*: all copies make the call, and none gets an answer until all have. Three
# collectives are enough to train a network. They are shown here on PyTorch's tensors, and work
# alike in MXNet and TensorFlow.
#
# The stored outputs are from two processes. In JupyterLab the notebook is one, and every
# collective just hands back what it got. To see it on more:
#
# ```sh
# python3 -m hvdbook run collectives -np 3 --no-cuda
# ```

# %%
import horovod.torch as hvd
import matplotlib.pyplot as plt
import torch

hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")

# %% [markdown]
# ## Rank, local rank and size
#
# | Call | Is | Use it to |
# |---|---|---|
# | `hvd.size()` | the number of processes | scale the learning rate |
# | `hvd.rank()` | this process's number, from 0 | choose its share of the data |
# | `hvd.local_rank()` | its number among those on its host | choose its GPU |
#
# Every rank runs every cell, but you see only what rank 0 prints. So `show` first gathers a value
# from each.


# %%
def show(title: str, value: object) -> None:
    print(title)
    for rank, theirs in enumerate(hvd.allgather_object(value, name="show")):
        print(f"  rank {rank}: {theirs}")


show("who is here", f"rank {hvd.rank()} of {hvd.size()}, local rank {hvd.local_rank()}")

# %% [markdown]
# On one host, rank and local rank agree. On two hosts with two GPUs each, the ranks would be 0,
# 1, 2, 3 and the local ranks 0, 1, 0, 1.
#
# ## Allreduce
#
# Each rank brings a tensor of the same shape, and all get the same result: the mean, unless you
# ask for another. Training uses it for gradients, and for metrics.

# %%
mine = torch.tensor([1.0, 2.0, 3.0]) + 10 * hvd.rank()
show("before", mine)
show("the mean", hvd.allreduce(mine))
show("the sum", hvd.allreduce(mine, op=hvd.Sum))

# %% [markdown]
# ## Broadcast
#
# All get a copy of one rank's tensor. Training uses it at the start, for the weights. The other
# ranks make the call too: their tensors give the shape, and their values count for nothing.

# %%
show("from rank 0", hvd.broadcast(mine, root_rank=0))

# %% [markdown]
# `broadcast_object` sends anything that can be pickled. Horovod pairs the ranks' calls by name.
# On a [stock Horovod](../docs/stock-horovod.md) the default name is the object's type, so a `dict`
# on one rank would wait for ever for a `None` on another. With a `name`, it works on any build.
# The same holds for `allgather_object`.

# %%
settings = {"epoch": 7} if hvd.rank() == 0 else None
show("before", settings)
show("after", hvd.broadcast_object(settings, root_rank=0, name="settings"))

# %% [markdown]
# ## Allgather
#
# All get every rank's tensor, joined in the order of the ranks. The first dimension may differ
# between ranks. Use it to collect predictions.

# %%
uneven = mine[: hvd.rank() + 1]
show("before", uneven)
show("gathered", hvd.allgather(uneven))

# %% [markdown]
# Here are the three side by side. A row is a rank, and a number's colour is that of the rank it
# came from; a mean, which is everyone's, is grey.

# %%
owner = torch.full((3,), hvd.rank())
panels = {
    "before": (mine, owner),
    "allreduce": (hvd.allreduce(mine), torch.full((3,), -1)),
    "broadcast": (hvd.broadcast(mine, 0), hvd.broadcast(owner, 0)),
    "allgather": (hvd.allgather(mine), hvd.allgather(owner)),
}
figure, axes = plt.subplots(
    ncols=4,
    sharey=True,
    figsize=(8, 0.6 + 0.5 * hvd.size()),
    width_ratios=[len(values) for values, _ in panels.values()],
    layout="constrained",
)
for ax, (title, panel) in zip(axes, panels.items(), strict=True):
    for rank, (values, owners) in enumerate(hvd.allgather_object(panel)):
        colours = ["gray" if who < 0 else f"C{who}" for who in owners.tolist()]
        boxes = ax.barh(f"rank {rank}", 0.9, left=range(len(values)), color=colours, alpha=0.4)
        ax.bar_label(boxes, [f"{value:g}" for value in values], label_type="center")
    ax.set(title=title, xticks=[], frame_on=False)
    ax.tick_params(left=False)
axes[0].invert_yaxis()
plt.show()

# %% [markdown]
# ## Why averaged gradients equal a larger batch
#
# A batch's loss is the mean of its samples' losses, so its gradient is the mean of their
# gradients. Cut the batch into equal slices, and the mean of the slices' means is that same mean.
#
# Take one weight, w = 0, and the loss (w - x)² / 2. A sample's gradient is w - x, which here is
# just -x. Each rank gets two samples.


# %%
def gradient(samples: torch.Tensor, at: float = 0.0) -> torch.Tensor:
    w = torch.tensor(at, requires_grad=True)
    ((w - samples) ** 2 / 2).mean().backward()
    return w.grad


batch = torch.arange(1.0, 4 * hvd.size(), 2)
my_slice = batch.reshape(hvd.size(), 2)[hvd.rank()]
show("samples", my_slice)
show("gradient", gradient(my_slice).item())
print("their mean:", hvd.allreduce(gradient(my_slice)).item())
print(f"one process, on all of {batch.tolist()}:", gradient(batch).item())

# %% [markdown]
# So ranks that start equal, and step by the mean, stay equal, and walk the path of one process
# with the whole batch. That is all there is to data-parallel training.

# %%
together = whole = alone = 0.0
for step in range(1, 4):
    whole -= 0.5 * gradient(batch, whole).item()
    together -= 0.5 * hvd.allreduce(gradient(my_slice, together)).item()
    alone -= 0.5 * gradient(my_slice, alone).item()
    print(
        f"step {step}: one process {whole},",
        f"ranks that average {hvd.allgather_object(together)},",
        f"ranks that do not {hvd.allgather_object(alone)}",
    )

# %% [markdown]
# The argument needs equal slices, and samples whose losses do not depend on each other. BatchNorm
# breaks the second: it normalises over one rank's slice.
#
# ## The one rule
#
# Every rank must make the same collective calls. This never returns on rank 0, which waits for
# calls that the others never make:
#
# ```python
# if hvd.rank() == 0:
#     print(hvd.allreduce(loss))
# ```
#
# Make the call on all ranks, and put only the `print` under the `if`.

# %% [markdown]
# For the same reason, all ranks meet once more before any leaves.

# %%
hvd.barrier()
if hvd.size() > 1:  # in JupyterLab, stay ready to run a cell again
    hvd.shutdown()

# %% [markdown]
# ## Next
#
# Train a network with these, in [PyTorch](pytorch_tutorial.ipynb), [Keras](keras_tutorial.ipynb),
# [Gluon](gluon_tutorial.ipynb) or [Module](module_tutorial.ipynb).
