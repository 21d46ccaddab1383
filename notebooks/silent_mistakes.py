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
# # Silent mistakes, made on purpose
#
# None of the five mistakes below raises an error, and under each the loss still falls. We make
# each one, measure the harm, and mend it.
#
# They need at least two ranks. In JupyterLab the notebook is one, and there the mistakes do no
# harm, which is why they survive a test on a laptop. The stored outputs are from two. To see it
# on more:
#
# ```sh
# python3 -m hvdbook run silent_mistakes -np 3 --no-cuda
# ```

# %%
import copy
import gzip
from collections.abc import Callable

import horovod.torch as hvd
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.utils.data import DistributedSampler

torch.set_num_threads(1)  # the network is small, and the ranks share this machine's cores

hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")

# %% [markdown]
# ## The set-up
#
# A small network learns a sample of MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges.
# Our main instrument is `gap`: the largest difference between any weight on one rank and the same
# weight on another. In a sound job it is exactly 0.


# %%
def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(f"../data/mnist-sample/{split}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = (read("images-idx3", 16).reshape(-1, 784) / 255 - 0.13) / 0.31  # standardised
    return images.astype("float32"), read("labels-idx1", 8).astype("int64")


images, labels = map(torch.from_numpy, load("train"))
val_images, val_labels = map(torch.from_numpy, load("t10k"))
BATCH = 32


def build_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(784, 64), nn.Tanh(), nn.Linear(64, 10))


def shard(epoch: int) -> np.ndarray:
    """This rank's samples, a row a step."""
    steps = len(labels) // (BATCH * hvd.size())
    order = np.random.default_rng(epoch).permutation(len(labels))[: steps * hvd.size() * BATCH]
    return order.reshape(steps, hvd.size(), BATCH)[:, hvd.rank()]


def distributed(model: nn.Module, kind: Callable, **settings: float) -> torch.optim.Optimizer:
    return hvd.DistributedOptimizer(kind(model.parameters(), **settings), model.named_parameters())


def gap(model: nn.Module) -> float:
    replicas = hvd.allgather(nn.utils.parameters_to_vector(model.parameters()).detach()[None])
    return (replicas.amax(0) - replicas.amin(0)).max().item()


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: np.ndarray) -> list[float]:
    """Returns each step's loss, averaged over the ranks."""
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return hvd.allreduce(torch.tensor(losses)).tolist()


@torch.no_grad()
def hits(model: nn.Module, samples: object = slice(None)) -> torch.Tensor:
    """1 for each of these validation samples that the model gets right, and 0 for the others."""
    return (model(val_images[samples]).argmax(1) == val_labels[samples]).double()


# %% [markdown]
# ## 1. No broadcast
#
# Each rank draws its own first weights. The gradients are averaged, so all ranks take the same
# steps, but from different places: the gap never closes. Each model is moved partly by gradients
# that were meant for another.

# %%
curves = {}
for title in ("no broadcast", "broadcast"):
    model = build_model(seed=hvd.rank())
    optimizer = distributed(model, torch.optim.SGD, lr=0.05 * hvd.size())
    if title == "broadcast":
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # the cure
    before = gap(model)
    curves[title] = train(model, optimizer, shard(0))
    scores = ", ".join(f"{score:.1%}" for score in hvd.allgather(hits(model).mean()[None]))
    print(f"{title:12}  gap {before:.3f} -> {gap(model):.3f}  accuracy of each rank: {scores}")

# %% [markdown]
# The loss gives no hint. Seen alone, either of these curves would pass for a healthy run.

# %%
plt.figure(figsize=(6, 3), layout="constrained")
for title, losses in curves.items():
    plt.plot(losses, label=title)
plt.gca().set(xlabel="step", ylabel="training loss", ylim=(0, None))
plt.legend()
plt.show()

# %% [markdown]
# The same seed on every rank hides this mistake, until the day that rank 0 alone loads a
# checkpoint.
#
# ## 2. Unsharded data
#
# Every rank shuffles with the same seed, and none takes a slice. All compute the same gradient,
# and the mean of equal gradients is that gradient. The gap stays 0, so that check passes, but the
# extra ranks add nothing: the job learns what one process does.

# %%
steps = len(shard(0))
unsharded = np.random.default_rng(0).permutation(len(labels))[: steps * BATCH].reshape(-1, BATCH)

alone = build_model(seed=0)
train(alone, torch.optim.SGD(alone.parameters(), lr=0.1), unsharded)

for title, batches in (("unsharded", unsharded), ("sharded", shard(0))):  # the second is the cure
    model = build_model(seed=0)
    train(model, distributed(model, torch.optim.SGD, lr=0.1), batches)
    seen = hvd.allgather(torch.tensor(batches.ravel()))
    wasted = torch.allclose(model[0].weight, alone[0].weight, rtol=0, atol=1e-5)
    print(
        f"{title:9}  gap {gap(model):.3f}  {len(seen)} samples read,",
        f"{len(seen.unique())} of them different  the same as one process: {wasted}",
    )

# %% [markdown]
# ## 3. Padded validation
#
# `DistributedSampler` gives every rank the same number of samples, by repeating some. For
# training that is harmless. For validation it means that the score depends on the number of
# ranks. The error is at most a sample a rank: small for 1,001 digits on two ranks, and large for
# a few hundred scans on 64. So we also try a set of eleven.
#
# The cure is to deal the samples out without padding. Validation has no collective inside its
# loop, so the shares may be uneven.


# %%
def accuracy(samples: object) -> str:
    mine = hits(model, samples)
    right, counted = hvd.allreduce(torch.tensor([mine.sum(), len(mine)]), op=hvd.Sum).tolist()
    return f"{right:.0f} of {counted:.0f} = {right / counted:.2%}"


for count in (len(val_labels), 11):
    padded = DistributedSampler(range(count), hvd.size(), hvd.rank(), shuffle=False)
    dealt = torch.arange(count)[hvd.rank() :: hvd.size()]  # the cure
    truth = hits(model, slice(count)).mean()
    print(f"one process {truth:.2%}   padded {accuracy(list(padded))}   dealt {accuracy(dealt)}")

# %% [markdown]
# ## 4. A mean of means
#
# Now that the shares may be uneven, there is a new way to go wrong: each rank works out its
# accuracy, and an allreduce averages those. That gives a small share the weight of a large one.
# It bites hardest when each rank reads its own file. Here the last rank's file holds only the
# eights, and the other ranks share the rest.
#
# The cure is to add up the right answers and the counts, and divide last.

# %%
owner = torch.arange(len(val_labels)) % max(hvd.size() - 1, 1)
owner[val_labels == 8] = hvd.size() - 1
mine = hits(model, owner == hvd.rank())
for rank, (count, mean) in enumerate(hvd.allgather_object((len(mine), mine.mean().item()))):
    print(f"rank {rank}: {mean:.2%} of {count} samples")

print(f"one process    {hits(model).mean():.2%}")
print(f"mean of means  {hvd.allreduce(mine.mean()):.2%}")
print(f"sums first     {accuracy(owner == hvd.rank())}")  # the cure

# %% [markdown]
# ## 5. Replicas that part after a resume
#
# We train with AdamW, and keep a checkpoint on rank 0 alone, as a job without a shared disk
# would. For comparison, the same run then goes on unbroken.


# %%
def start() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = build_model(seed=0)
    return model, distributed(model, torch.optim.AdamW, lr=0.001, weight_decay=0.1)


unbroken, optimizer = start()
train(unbroken, optimizer, shard(0)[:20])
if hvd.rank() == 0:
    checkpoint = copy.deepcopy((unbroken.state_dict(), optimizer.state_dict()))
losses = train(unbroken, optimizer, shard(1))
print(f"unbroken: the loss ends at {np.mean(losses[-10:]):.2f}")

# %% [markdown]
# Rank 0 loads the checkpoint. There are three ways to tell the others:
#
# 1. Broadcast the weights only. Rank 0 has AdamW's running averages and the others have none,
#    so the same gradient moves them differently.
# 2. Follow that with `hvd.broadcast_optimizer_state`. This is the fix. But a stock Horovod takes a
#    real step on a rank whose optimizer is empty, and weight decay then moves the weights.
# 3. Send the optimizer's state as an object, and the weights last. This is right on any build.


# %%
def weights_only(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)


def weights_then_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)


def object_then_weights(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.load_state_dict(hvd.broadcast_object(optimizer.state_dict(), 0, name="optimizer"))
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)


for tell_the_others in (weights_only, weights_then_optimizer, object_then_weights):
    model, optimizer = start()
    if hvd.rank() == 0:
        model.load_state_dict(checkpoint[0])
        optimizer.load_state_dict(copy.deepcopy(checkpoint[1]))
    tell_the_others(model, optimizer)
    before = gap(model)
    losses = train(model, optimizer, shard(1))
    same = hvd.allgather_object(torch.allclose(model[0].weight, unbroken[0].weight, 0, 1e-6))
    print(
        f"{tell_the_others.__name__:22}  loss {np.mean(losses[-10:]):.2f}",
        f" gap {before:<5.1g} -> {gap(model):<5.1g}  as if unbroken: {all(same)}",
    )

# %% [markdown]
# A rank that leaves takes the job down with it, so all meet once more before they do.

# %%
hvd.barrier()
if hvd.size() > 1:  # in JupyterLab, stay ready to run a cell again
    hvd.shutdown()

# %% [markdown]
# ## What to check in your own job
#
# | Check | Catches |
# |---|---|
# | The ranks' weights are equal at the end | no broadcast, no averaging, a bad resume |
# | N ranks match one with N times the batch, over ten steps | unsharded data, an unscaled rate |
# | Validation's count and score are the same on any N | padding, a mean of means |
# | A resumed run equals an unbroken one | state that was not saved, or not sent |
#
# [The scripts](../docs/scripts.md) make the first check in every run, and their tests make the
# rest. A stock Horovod makes [mistakes of its own](../docs/stock-horovod.md), just as silently.
