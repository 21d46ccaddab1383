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
# With k workers the batch is k times as large, and an epoch has k times fewer steps. What should
# happen to the learning rate? We try three answers, for 16, 32 and 64 workers.
#
# A laptop is enough. Only the global batch matters to the result, so whatever ranks there are
# share that batch between them, and stand in for all the workers. The stored outputs are from
# two. To check that the number makes no difference:
#
# ```sh
# python3 -m hvdbook run learning_rate -np 3 --no-cuda
# ```

# %%
import gzip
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
# k small steps move the weights by the sum of k gradients. One large step moves them by the mean
# of those gradients, so it needs k times the rate to go as far. That is the *linear scaling
# rule*.
#
# It assumes that the gradient changes little over those k steps. In the first epochs it changes
# fast, and a long step overshoots. A *warm-up* starts at the rate of one worker, and rises to the
# scaled rate step by step. Both are from Goyal et al., "Accurate, Large Minibatch SGD" (2017).

# %%
BATCH, RATE, EPOCHS, WARMUP_EPOCHS, SEEDS = 16, 0.01, 6, 3, 3


def unscaled(workers: int, epoch: float) -> float:
    return RATE


def scaled(workers: int, epoch: float) -> float:
    return RATE * workers


def warmed_up(workers: int, epoch: float) -> float:
    return RATE + (RATE * workers - RATE) * min(epoch / WARMUP_EPOCHS, 1)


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
        layers += [layer := nn.Linear(inputs, 64), nn.ReLU()]
        nn.init.kaiming_uniform_(layer.weight)
    return nn.Sequential(*layers, nn.Linear(64, 10))


def train(workers: int, schedule: Callable, seed: int) -> list[float]:
    """Returns the validation accuracy after each epoch."""
    model, accuracies = build_model(seed), []
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    rank, size = (hvd.rank(), hvd.size()) if workers > 1 else (0, 1)
    if workers > 1:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), groups=1)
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
# First the mark to reach: one worker with a batch of 16. Every figure is a final accuracy, one
# for each of three seeds. A run that ends below 70% has failed.


# %%
def report(title: str, runs: list[list[float]]) -> None:
    print(f"{title:22}", *(f"{run[-1]:7.0%}" if run[-1] >= 0.7 else " failed" for run in runs))


# These runs need no communication, so the ranks take the seeds in turn.
mine = {seed: train(1, unscaled, seed) for seed in range(hvd.rank(), SEEDS, hvd.size())}
shares = hvd.allgather_object(mine)
baseline = [shares[seed % hvd.size()][seed] for seed in range(SEEDS)]
report("1 worker", baseline)

# %%
WORKERS, SCHEDULES, results = (16, 32, 64), (unscaled, scaled, warmed_up), {}
for workers in WORKERS:
    for schedule in SCHEDULES:
        results[workers, schedule] = [train(workers, schedule, seed) for seed in range(SEEDS)]
        report(f"{workers} workers, {schedule.__name__}", results[workers, schedule])

# %% [markdown]
# The upper row shows the rates, and the lower what came of them. A line is the median of the
# seeds, and its band their range.

# %%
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
# - **Unscaled** is safe, and falls further behind with every doubling: the steps are too few.
# - **Scaled** catches up at 16 workers. At 32 its first steps wreck the network.
# - **Warmed up** carries the same scaled rate through at 32.
# - At 64 no warm-up this short helps. Beyond some batch size the rule stops working.
#
# Where those limits lie depends on the model and the data, and this experiment is sized so that
# all of them show. Goyal et al. kept ResNet-50's accuracy on ImageNet up to a batch of 8,192,
# with five epochs of warm-up.
#
# In [the scripts](../docs/scripts.md), `--lr` is the rate of one process, and `--warmup-epochs`
# the time to reach the scaled rate. The rule is for SGD; for Adam and its kin, tune the rate
# afresh.

# %% [markdown]
# A rank that leaves takes the job down with it, so all meet once more before they do.

# %%
hvd.barrier()
if hvd.size() > 1:  # in JupyterLab, stay ready to run a cell again
    hvd.shutdown()
