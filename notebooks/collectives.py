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
# Horovod starts several copies of one program, and gives them a few ways to communicate. Each way
# is a *collective*: every copy makes the call, and no copy gets an answer until all of them have
# made it. Three collectives are enough to train a network. This notebook shows them on PyTorch's
# tensors, and they work in the same way in MXNet and TensorFlow.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `collectives.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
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
# | Call | What it returns | What you use it for |
# |---|---|---|
# | `hvd.size()` | the number of processes | to scale the learning rate |
# | `hvd.rank()` | the number of this process, from 0 | to choose its shard of the data |
# | `hvd.local_rank()` | its number among the processes on its host | to choose its GPU |
#
# Every rank runs every cell, but this page shows only what rank 0 prints. The function `show`
# therefore gathers a value from each rank first.


# %%
def show(title: str, value: object) -> None:
    print(title)
    for rank, theirs in enumerate(hvd.allgather_object(value, name="show")):
        print(f"  rank {rank}: {theirs}")


show("who is here", f"rank {hvd.rank()} of {hvd.size()}, local rank {hvd.local_rank()}")

# %% [markdown]
# On one host, the rank and the local rank are the same. On two hosts with two GPUs each, the ranks
# would be 0, 1, 2, 3 and the local ranks would be 0, 1, 0, 1.
#
# ## Allreduce
#
# Each rank passes in a tensor of the same shape, and all ranks get the same result. That result is
# the mean, unless you ask for another operation. Training uses allreduce for gradients and for
# metrics.

# %%
mine = torch.tensor([1.0, 2.0, 3.0]) + 10 * hvd.rank()
show("before", mine)
show("the mean", hvd.allreduce(mine))
show("the sum", hvd.allreduce(mine, op=hvd.Sum))

# %% [markdown]
# ## Broadcast
#
# Every rank gets a copy of one rank's tensor. Training uses a broadcast at the start, for the
# weights. The other ranks make the call too. Their tensors give the shape, and their values are
# ignored.

# %%
show("from rank 0", hvd.broadcast(mine, root_rank=0))

# %% [markdown]
# `broadcast_object` sends anything that can be pickled. Horovod matches the calls of the ranks by
# name. On a [stock Horovod](../docs/reference/stock-horovod.md), the default name is the object's
# type, so a rank that passes a `dict` would wait for ever for a rank that passes `None`. If you
# give a `name`, the call works on any build. The same is true of `allgather_object`.

# %%
settings = {"epoch": 7} if hvd.rank() == 0 else None
show("before", settings)
show("after", hvd.broadcast_object(settings, root_rank=0, name="settings"))

# %% [markdown]
# ## Allgather
#
# Every rank gets the tensors of all ranks, joined in the order of the ranks. The first dimension
# may differ between ranks. Use allgather to collect predictions.

# %%
uneven = mine[: hvd.rank() + 1]
show("before", uneven)
show("gathered", hvd.allgather(uneven))

# %% [markdown]
# The figure shows the three collectives side by side. Each row is a rank. A number has the colour
# of the rank that it came from, and a mean is grey.

# %% mystnb={"image": {"alt": "Four panels with a row for each rank. Before, the ranks hold 1 2 3 and 11 12 13. After allreduce both hold 6 7 8, after broadcast both hold 1 2 3, and after allgather both hold all six numbers."}}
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
# The loss of a batch is the mean of its samples' losses, so its gradient is the mean of their
# gradients. If you cut the batch into equal slices, the mean of the slices' gradients is that same
# mean.
#
# Take a model with one weight, w = 0, and the loss (w - x)² / 2. The gradient of a sample is w -
# x, which here is just -x. Each rank gets two samples.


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
# Ranks that start equal, and that all step by the mean gradient, therefore stay equal. They follow
# the same path as one process with the whole batch. This is the whole idea of data-parallel
# training.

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
# breaks the second condition, because it normalises over the slice of one rank.
#
# ## The one rule
#
# Every rank must make the same collective calls. If you put an allreduce under `if hvd.rank() ==
# 0`, it never returns, because rank 0 waits for calls that the other ranks never make. Make the
# call on all ranks, and put only the `print` under the `if`. In [Debug a hang](debug_a_hang.ipynb)
# you break this rule on purpose.

# %% [markdown]
# ## Exercises
#
# Each exercise has a cell for your answer, a cell that checks it, and a folded solution. Edit the
# answer, run it, and then run the check. The checks need at least two ranks, and they pass only if
# your answer is right on every rank.


# %%
def verdict(passed: bool, hint: str) -> None:
    passed_everywhere = all(hvd.allgather_object(bool(passed), name="verdict"))
    print("Correct." if passed_everywhere else f"Not yet. {hint}")


# %% [markdown]
# ### Exercise 1: the mean of uneven shards
#
# Each rank holds a different number of values. Return the mean of all the values, on every rank.
# Try to do it without sending the values themselves.


# %% tags=["answer"]
def overall_mean(values: torch.Tensor) -> float:
    return hvd.allreduce(values.mean()).item()  # Your code here. Why is this wrong?


# %% tags=["check"]
shards = [torch.full((1 + 2 * rank,), 10.0 * rank) for rank in range(hvd.size())]
truth = torch.cat(shards).mean().item()
error = overall_mean(shards[hvd.rank()]) - truth
verdict(abs(error) < 1e-4, "A mean of means gives a small shard the weight of a large one.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def overall_mean(values: torch.Tensor) -> float:
#     total, count = hvd.allreduce(torch.tensor([values.sum(), len(values)]), op=hvd.Sum)
#     return (total / count).item()
# ```
#
# Each rank sends two numbers, however many values it holds.
#
# </details>

# %% [markdown]
# ### Exercise 2: keep the best weights
#
# Each rank has trained a model of its own, and knows its own loss. Return the weights of the rank
# with the lowest loss, on every rank. You need two collectives.


# %% tags=["answer"]
def best_weights(weights: torch.Tensor, loss: float) -> torch.Tensor:
    return weights  # Your code here.


# %% tags=["check"]
results = []
for best in range(hvd.size()):
    weights = torch.tensor([1.0, 2.0, 3.0]) + 10 * hvd.rank()
    answer = best_weights(weights, loss=0.1 if hvd.rank() == best else 0.5)
    results.append(answer.tolist() == [1 + 10 * best, 2 + 10 * best, 3 + 10 * best])
verdict(all(results), "First let every rank find out which rank is the best.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def best_weights(weights: torch.Tensor, loss: float) -> torch.Tensor:
#     losses = hvd.allgather(torch.tensor([loss]))
#     return hvd.broadcast(weights, root_rank=losses.argmin().item())
# ```
#
# All ranks must give the same `root_rank`. They can, because the allgather gives them all the same
# list of losses.
#
# </details>

# %% [markdown]
# ## Next
#
# Use these collectives to train a network, in [PyTorch](pytorch_tutorial.ipynb),
# [Keras](keras_tutorial.ipynb), [Gluon](gluon_tutorial.ipynb) or [Module](module_tutorial.ipynb).
