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
# # Learning-rate scaling and warm-up
#
# With k workers, the global batch is k times as large, and an epoch has k times fewer steps. What
# should happen to the learning rate? This notebook tries three answers, for 16, 32 and 64 workers.
#
# A laptop is enough. The result depends only on the global batch, so the ranks that you have share
# that batch between them and stand in for all the workers.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `learning_rate.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
# ```

# %%
import gzip
import math
from collections.abc import Callable

import horovod.torch as hvd
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

torch.set_num_threads(1)  # the network is small, and the ranks share this machine's cores
torch.set_default_dtype(torch.float64)  # a run on the edge of diverging magnifies any rounding

hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")

# %% [markdown]
# ## The three answers
#
# The first answer is to leave the learning rate as it is. The second is the *linear scaling rule*.
# k small steps move the weights by the sum of k gradients. One large step moves them by the mean
# of those gradients, so it needs k times the learning rate to go as far.
#
# That rule assumes that the gradient changes little over those k steps. In the first epochs the
# gradient changes fast, and a long step overshoots. The third answer is therefore a *warm-up*,
# which starts at the learning rate of one worker and rises step by step to the scaled learning
# rate. The rule and the warm-up are from Goyal et al., "Accurate, Large Minibatch SGD" (2017).

# %%
BATCH = 16  # for each worker
LEARNING_RATE = 0.01  # for one worker
EPOCHS = 6
WARMUP_EPOCHS = 3
SEEDS = 3


def unscaled(workers: int, epoch: float) -> float:
    return LEARNING_RATE


def scaled(workers: int, epoch: float) -> float:
    return LEARNING_RATE * workers


def warmed_up(workers: int, epoch: float) -> float:
    progress = min(epoch / WARMUP_EPOCHS, 1)
    return LEARNING_RATE + (LEARNING_RATE * workers - LEARNING_RATE) * progress


# %% [markdown]
# ## The experiment
#
# A network with three hidden layers learns a sample of MNIST, by Yann LeCun, Corinna Cortes and
# Christopher Burges.


# %%
def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(f"../data/mnist-sample/{split}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = (read("images-idx3", 16).reshape(-1, 784) / 255 - 0.13) / 0.31  # standardised
    return images.astype("float64"), read("labels-idx1", 8).astype("int64")


images, labels = map(torch.from_numpy, load("train"))
val_images, val_labels = map(torch.from_numpy, load("t10k"))


def build_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers = []
    for inputs in (784, 64, 64):
        layer = nn.Linear(inputs, 64)
        nn.init.kaiming_uniform_(layer.weight)
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, 10))


def train(workers: int, schedule: Callable, seed: int) -> list[float]:
    """Returns the validation accuracy after each epoch."""
    model, accuracies = build_model(seed), []
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    rank, size = (hvd.rank(), hvd.size()) if workers > 1 else (0, 1)
    if workers > 1:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    steps = len(labels) // (BATCH * workers)
    for epoch in range(EPOCHS):
        order = np.random.default_rng([seed, epoch]).permutation(len(labels))
        for step, batch in enumerate(order[: steps * BATCH * workers].reshape(steps, -1)):
            optimizer.param_groups[0]["lr"] = schedule(workers, epoch + step / steps)
            optimizer.zero_grad()
            mine = batch[rank::size]
            loss = cross_entropy(model(images[mine]), labels[mine], reduction="sum")
            (loss * size / len(batch)).backward()  # right even when the slices are uneven
            optimizer.step()
        accuracies.append((model(val_images).argmax(1) == val_labels).double().mean().item())
    return accuracies


# %% [markdown]
# The baseline is one worker with a batch of 16. Each number below is the final accuracy for one of
# three seeds. A run that ends below 70% counts as failed.


# %%
def report(title: str, runs: list[list[float]]) -> None:
    print(f"{title:22}", *(f"{run[-1]:7.0%}" if run[-1] >= 0.7 else " failed" for run in runs))


# These runs need no communication, so the ranks take the seeds in turn.
mine = {seed: train(1, unscaled, seed) for seed in range(hvd.rank(), SEEDS, hvd.size())}
shares = hvd.allgather_object(mine)
baseline = [shares[seed % hvd.size()][seed] for seed in range(SEEDS)]
report("1 worker", baseline)

# %%
WORKERS = (16, 32, 64)
SCHEDULES = (unscaled, scaled, warmed_up)
results = {}
for workers in WORKERS:
    for schedule in SCHEDULES:
        results[workers, schedule] = [train(workers, schedule, seed) for seed in range(SEEDS)]
        report(f"{workers} workers, {schedule.__name__}", results[workers, schedule])

# %% [markdown]
# The upper row shows the learning rates, and the lower row shows the accuracy that they gave. Each
# line is the median of the seeds, and its band is their range.

# %% mystnb={"image": {"alt": "Learning rate and validation accuracy for 16, 32 and 64 workers. The scaled learning rate works at 16 workers, needs a warm-up at 32, and fails even with a warm-up at 64. The unscaled one falls further behind as workers are added."}}
figure, axes = plt.subplots(
    2, 3, figsize=(8, 4.5), sharex=True, sharey="row", height_ratios=[1, 2], layout="constrained"
)
moments, epochs = np.linspace(0, EPOCHS, 61), range(1, EPOCHS + 1)
for (top, bottom), workers in zip(axes.T, WORKERS, strict=True):
    for schedule in SCHEDULES:
        runs = np.array(results[workers, schedule])
        top.plot(moments, [schedule(workers, moment) for moment in moments])
        bottom.plot(epochs, np.median(runs, 0), label=schedule.__name__)
        bottom.fill_between(epochs, runs.min(0), runs.max(0), alpha=0.2)
    bottom.plot(epochs, np.median(baseline, 0), "k:", label="1 worker")
    top.set_title(f"{workers} workers: batch {BATCH * workers}")
    bottom.set_xlabel("epoch")
axes[0, 0].set_ylabel("learning rate")
axes[1, 0].set_ylabel("validation accuracy")
axes[1, 0].legend()
plt.show()

# %% [markdown]
# ## What it shows
#
# - **Unscaled** is safe, but it falls further behind with every doubling, because it takes too few
#   steps.
# - **Scaled** catches up at 16 workers. At 32 workers, its first steps make the training diverge.
# - **Warmed up** reaches the same scaled learning rate at 32 workers, and trains well.
# - At 64 workers, a warm-up this short does not help. Beyond some batch size, the rule stops
#   working.
#
# Where those limits lie depends on the model and the data. This experiment is sized so that all of
# them show. Goyal et al. kept the accuracy of ResNet-50 on ImageNet up to a batch of 8,192, with
# five epochs of warm-up.
#
# In [the scripts](../docs/reference/scripts.md), `--lr` is the learning rate of one process, and
# `--warmup-epochs` is the time that it takes to reach the scaled learning rate. The rule is for
# SGD. For Adam and similar optimizers, tune the learning rate again.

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
# ### Exercise 1: the same training on more workers
#
# A script multiplies its `--lr` by the number of workers, and its `--batch-size` is for one
# worker. You have tuned both on `before` workers. Return the batch size and the learning rate that
# give exactly the same training on `after` workers.


# %% tags=["answer"]
def same_training(batch: int, learning_rate: float, before: int, after: int) -> tuple[int, float]:
    return batch, learning_rate  # Your code here.


# %% tags=["check"]
are_right = []
for before, after in ((4, 16), (8, 2)):
    new_batch, new_learning_rate = same_training(64, 0.1, before, after)
    are_right.append(new_batch * after == 64 * before)
    are_right.append(math.isclose(new_learning_rate * after, 0.1 * before))
verdict(all(are_right), "Keep both the global batch and the scaled learning rate as they were.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def same_training(batch: int, learning_rate: float, before: int, after: int) -> tuple[int, float]:
#     return batch * before // after, learning_rate * before / after
# ```
#
# The global batch stays the same, so no new warm-up and no new tuning are needed. The price is
# less work for each worker between two allreduces.
#
# </details>

# %% [markdown]
# ### Exercise 2: warm up, and then decay
#
# Real schedules also lower the learning rate towards the end. Follow `warmed_up` until
# `WARMUP_EPOCHS`. From there, fall in a straight line to 0 at `EPOCHS`. When your schedule passes,
# try it with `train(32, with_decay, seed=0)`.


# %% tags=["answer"]
def with_decay(workers: int, epoch: float) -> float:
    return warmed_up(workers, epoch)  # Your code here.


# %% tags=["check"]
epochs_to_try = np.linspace(0, EPOCHS, 25)
corners = [LEARNING_RATE, LEARNING_RATE * 32, 0]
expected = np.interp(epochs_to_try, [0, WARMUP_EPOCHS, EPOCHS], corners)
answers = [with_decay(32, epoch) for epoch in epochs_to_try]
verdict(np.allclose(answers, expected), "The decay starts from the scaled learning rate.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def with_decay(workers: int, epoch: float) -> float:
#     if epoch < WARMUP_EPOCHS:
#         return warmed_up(workers, epoch)
#     remaining = (EPOCHS - epoch) / (EPOCHS - WARMUP_EPOCHS)
#     return scaled(workers, epoch) * remaining
# ```
#
# The schedule depends only on the epoch and on the number of workers, so all ranks compute the
# same value without communicating.
#
# </details>

# %% [markdown]
# ## Next
#
# [Silent mistakes](silent_mistakes.ipynb) shows five more ways for a job to train badly without
# any error.
