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
# None of the five mistakes below raises an error, and the loss still falls with each of them. This
# notebook makes each mistake, measures the harm, and fixes it. On one rank the mistakes do no
# harm, which is why they survive a test with one process.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `silent_mistakes.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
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
# Our main measurement is `gap`: the largest difference between a weight on one rank and the same
# weight on another rank. In a correct job it is exactly 0.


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
    """This rank's samples, with one row for each step."""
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
# Each rank draws its own initial weights. The gradients are averaged, so all ranks take the same
# steps. But they take them from different starting points, and so the gap never closes. Each model
# is moved partly by gradients that were computed for another model.

# %%
curves = {}
for title in ("no broadcast", "broadcast"):
    model = build_model(seed=hvd.rank())
    optimizer = distributed(model, torch.optim.SGD, lr=0.05 * hvd.size())
    if title == "broadcast":
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # the fix
    before = gap(model)
    curves[title] = train(model, optimizer, shard(0))
    scores = ", ".join(f"{score:.1%}" for score in hvd.allgather(hits(model).mean()[None]))
    print(f"{title:12}  gap {before:.3f} -> {gap(model):.3f}  accuracy of each rank: {scores}")

# %% [markdown]
# The loss gives no hint of the mistake. If you saw only one of these curves, you would take it for
# a healthy run.

# %% mystnb={"image": {"alt": "Training loss by step, with and without a broadcast. Both curves fall smoothly, so neither looks broken."}}
plt.figure(figsize=(6, 3), layout="constrained")
for title, losses in curves.items():
    plt.plot(losses, label=title)
plt.gca().set(xlabel="step", ylabel="training loss", ylim=(0, None))
plt.legend()
plt.show()

# %% [markdown]
# If all ranks use the same seed, this mistake stays hidden until the day that rank 0 alone loads a
# checkpoint.
#
# ## 2. Unsharded data
#
# Every rank shuffles with the same seed, and no rank takes a slice. All ranks compute the same
# gradient, and the mean of equal gradients is that same gradient. The gap stays 0, so our
# measurement finds nothing. But the extra ranks add nothing: the job learns exactly what one
# process does.

# %%
steps = len(shard(0))
unsharded = np.random.default_rng(0).permutation(len(labels))[: steps * BATCH].reshape(-1, BATCH)

alone = build_model(seed=0)
train(alone, torch.optim.SGD(alone.parameters(), lr=0.1), unsharded)

for title, batches in (("unsharded", unsharded), ("sharded", shard(0))):  # the second is the fix
    model = build_model(seed=0)
    train(model, distributed(model, torch.optim.SGD, lr=0.1), batches)
    seen = hvd.allgather(torch.tensor(batches.ravel()))
    wasted = torch.allclose(model[0].weight, alone[0].weight, rtol=0, atol=1e-5)
    print(
        f"{title:9}  gap {gap(model):.3f}  {len(seen)} samples read,",
        f"{len(seen.unique())} different  same as one process: {wasted}",
    )

# %% [markdown]
# ## 3. Padded validation
#
# `DistributedSampler` repeats some samples, so that every rank gets the same number. For training
# that is harmless. For validation it makes the score depend on the number of ranks. The error is
# at most one sample for each rank. That is small for 1,001 images on two ranks, but large for a
# few hundred images on 64 ranks. To make it visible, we also try a set of eleven images.
#
# The fix is to shard the samples without padding. Validation has no collective inside its loop, so
# the shards may differ in size.


# %%
def accuracy(samples: object) -> str:
    mine = hits(model, samples)
    right, counted = hvd.allreduce(torch.tensor([mine.sum(), len(mine)]), op=hvd.Sum).tolist()
    return f"{right:.0f} of {counted:.0f} = {right / counted:.2%}"


for count in (len(val_labels), 11):
    padded = DistributedSampler(range(count), hvd.size(), hvd.rank(), shuffle=False)
    unpadded = torch.arange(count)[hvd.rank() :: hvd.size()]  # the fix
    truth = hits(model, slice(count)).mean()
    print(f"one process {truth:.2%}")
    print(f"  padded   {accuracy(list(padded))}")
    print(f"  unpadded {accuracy(unpadded)}")

# %% [markdown]
# ## 4. A mean of means
#
# Shards that differ in size allow a new mistake. Each rank computes its own accuracy, and an
# allreduce averages those accuracies. This gives a small shard the same weight as a large one. The
# error is largest when each rank reads its own file. Here the last rank's file holds only the
# eights, and the other ranks share the rest.
#
# The fix is to add up the right answers and the counts, and to divide last.

# %%
owner = torch.arange(len(val_labels)) % max(hvd.size() - 1, 1)
owner[val_labels == 8] = hvd.size() - 1
mine = hits(model, owner == hvd.rank())
for rank, (count, mean) in enumerate(hvd.allgather_object((len(mine), mine.mean().item()))):
    print(f"rank {rank}: {mean:.2%} of {count} samples")

print(f"one process    {hits(model).mean():.2%}")
print(f"mean of means  {hvd.allreduce(mine.mean()):.2%}")
print(f"sums first     {accuracy(owner == hvd.rank())}")  # the fix

# %% [markdown]
# ## 5. Ranks that diverge after a resume
#
# We train with AdamW and keep a checkpoint on rank 0 alone, as a job without a shared disk would.
# For comparison, the same run then continues without a break.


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
# Rank 0 loads the checkpoint. There are three ways to pass it to the other ranks:
#
# 1. Broadcast only the weights. Rank 0 has AdamW's running averages and the other ranks do not, so
#    the same gradient moves their weights differently.
# 2. Call `hvd.broadcast_optimizer_state` afterwards. This is the fix. However, a stock Horovod
#    takes a real step on a rank whose optimizer is empty, and weight decay then changes that
#    rank's weights.
# 3. Send the optimizer's state as an object, and send the weights last. This is right on any
#    build.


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
# ## What to check in your own job
#
# | Check | What it catches |
# |---|---|
# | The ranks' weights are equal at the end | no broadcast, no averaging, a bad resume |
# | N ranks match one rank with N times the batch | unsharded data, an unscaled learning rate |
# | Validation gives the same count and score on any N | padding, a mean of means |
# | A resumed run equals an unbroken one | state that was not saved, or not sent |
#
# Make the second comparison over about ten steps, because rounding differences grow after that.
# [The scripts](../docs/reference/scripts.md) make the first check in every run, and their tests
# make the others. A stock Horovod also makes [silent mistakes of its
# own](../docs/reference/stock-horovod.md).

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
# ### Exercise 1: a check that misses nothing
#
# `gap` looks only at the parameters. A model with BatchNorm also has running statistics, which are
# part of a checkpoint, and which are not parameters. Write a check that compares everything that a
# checkpoint would hold.


# %% tags=["answer"]
def ranks_agree(model: nn.Module) -> bool:
    return gap(model) == 0  # Your code here.


# %% tags=["check"]
normalisation = nn.BatchNorm1d(3)
agreed_at_first = ranks_agree(normalisation)
normalisation(torch.arange(6.0).reshape(2, 3) + hvd.rank())  # updates the running statistics
agreed_afterwards = ranks_agree(normalisation)
verdict(agreed_at_first and not agreed_afterwards, "Look at model.state_dict().")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def ranks_agree(model: nn.Module) -> bool:
#     everything = torch.cat([value.flatten().double() for value in model.state_dict().values()])
#     copies = hvd.allgather(everything[None])
#     return bool((copies == copies[0]).all())
# ```
#
# During training, the running statistics of the ranks always differ a little, because each rank
# sees other samples. The ImageNet scripts average them before they validate and save.
#
# </details>

# %% [markdown]
# ### Exercise 2: find the sixth mistake
#
# This function gives each rank its own samples, and all ranks get equally many. It still has a
# silent mistake. Print its result for two epochs, find the mistake, and fix it.


# %% tags=["answer"]
def samples_of(epoch: int) -> list[int]:
    sampler = DistributedSampler(range(120), hvd.size(), hvd.rank())
    # Your code here.
    return list(sampler)


# %% tags=["check"]
everyones_samples = hvd.allgather(torch.tensor(samples_of(1))).tolist()
covers_the_data = set(everyones_samples) == set(range(120)) and len(everyones_samples) < 240
verdict(covers_the_data and samples_of(1) != samples_of(0), "Compare epoch 0 with epoch 1.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def samples_of(epoch: int) -> list[int]:
#     sampler = DistributedSampler(range(120), hvd.size(), hvd.rank())
#     sampler.set_epoch(epoch)
#     return list(sampler)
# ```
#
# Without `set_epoch`, every epoch has the same order, and each rank sees the same shard for the
# whole run.
#
# </details>

# %% [markdown]
# ## Next
#
# [Repair a script with `check`](repair_with_check.ipynb) finds such mistakes in a whole script,
# with one command.
