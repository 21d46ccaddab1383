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
# # From one process to many in PyTorch
#
# We train a small network on digits in the plain way, add the five lessons that make it
# data-parallel, and check that many processes learn exactly what one would.
#
# The stored outputs are from two processes. In JupyterLab the notebook is one, and every cell
# still runs. To see it on more:
#
# ```sh
# python3 -m hvdbook run pytorch_tutorial -np 3 --no-cuda
# ```

# %%
import gzip
from collections.abc import Callable

import horovod.torch as hvd
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)  # the network is small, and the ranks share this machine's cores

# %% [markdown]
# ## Plain training
#
# The data is a sample of MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges.


# %%
def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(f"../data/mnist-sample/{split}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = (read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255 - 0.13) / 0.31  # standardised
    return images.astype("float32"), read("labels-idx1", 8).astype("int64")


images, labels = load("train")
val_images, val_labels = load("t10k")
print(f"{len(labels)} digits to train on, and {len(val_labels)} to validate")

# %% [markdown]
# The network is a small LeNet. Its tanh and average pooling are smooth, so differences in
# rounding stay small, and two runs can be compared weight by weight at the end.

# %%
BATCH, EPOCHS, RATE = 32, 3, 0.02
device = torch.device("cpu")


def build_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(1, 6, kernel_size=5), nn.Tanh(), nn.AvgPool2d(2),
        nn.Conv2d(6, 16, kernel_size=5), nn.Tanh(), nn.AvgPool2d(2),
        nn.Flatten(), nn.Linear(256, 64), nn.Tanh(),
        nn.Linear(64, 10),
    ).to(device)  # fmt: skip


@torch.no_grad()
def predict(model: nn.Module, images: np.ndarray) -> np.ndarray:
    """The chance of each digit, a row an image."""
    return model.eval()(torch.tensor(images, device=device)).softmax(1).cpu().numpy()


def weights(model: nn.Module) -> np.ndarray:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()


# %% [markdown]
# The training loop takes the optimizer and the batches as arguments. Those two are all that will
# change.


# %%
def shuffled(epoch: int, batch_size: int = BATCH) -> np.ndarray:
    """The indices of an epoch's samples, a row a step."""
    order = np.random.default_rng(epoch).permutation(len(labels))
    return order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)


def validate(model: nn.Module, epoch: int) -> tuple[float, float]:
    chances = predict(model, val_images)
    loss = -np.log(chances[np.arange(len(val_labels)), val_labels]).mean()
    accuracy = (chances.argmax(1) == val_labels).mean()
    print(f"epoch {epoch + 1}  val loss {loss:.3f}  accuracy {accuracy:.1%}")
    return loss, accuracy


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Callable) -> list:
    history = []
    for epoch in range(EPOCHS):
        model.train()
        for batch in batches(epoch):
            x, y = (torch.tensor(a[batch], device=device) for a in (images, labels))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        history.append(validate(model, epoch))
    return history


# %%
plain = build_model(seed=0)
optimizer = torch.optim.SGD(plain.parameters(), lr=RATE, momentum=0.9)
plain_history = train(plain, optimizer, shuffled)

# %% [markdown]
# ## Lesson 1: init
#
# `horovodrun` starts several copies of one program. So far each has trained alone, and they all
# did the same work. `hvd.init()` connects them, and gives each a number, its *rank*.
#
# What you see is rank 0's output. To look at the others, `everyone` gathers a value from each.

# %%
hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")


def everyone(value: object, name: str) -> list:
    return hvd.allgather_object(value, name=name)


print("ranks:", everyone(hvd.rank(), "rank"))

# %% [markdown]
# ## Lesson 2: pin the device
#
# Left alone, every process on a host takes GPU 0, and two GPUs are slower than one. The *local
# rank* counts the processes of one host from 0, so it is the number of this process's GPU.

# %%
if hvd.cuda_built() and torch.cuda.is_available():
    device = torch.device("cuda", hvd.local_rank())
    torch.cuda.set_device(device)
print("devices:", everyone(str(device), "device"))

# %% [markdown]
# ## Share out the data
#
# More processes help only if they see different samples. All ranks shuffle alike and cut the same
# *global batches*, and each takes its own slice of every one. So no sample is seen twice, and all
# ranks take the same number of steps. They must: a rank with a step to spare would wait for the
# others for ever.


# %%
def shard(epoch: int) -> np.ndarray:
    global_batches = shuffled(epoch, BATCH * hvd.size())
    return global_batches.reshape(-1, hvd.size(), BATCH)[:, hvd.rank()]


print(f"{len(shard(0))} steps an epoch, where one process took {len(shuffled(0))}")
for rank, first in enumerate(everyone(shard(0)[0, :5], "first samples")):
    print(f"rank {rank} starts with samples {first}")

# %% [markdown]
# ## Lesson 3: scale the learning rate
#
# N ranks take N times fewer steps an epoch, so each step must be N times as long. With many ranks
# the rate has to get there gradually; the [notebook on warm-up](learning_rate.ipynb) shows why.

# %%
rate = RATE * hvd.size()
print(f"{RATE} becomes {rate:g}")

# %% [markdown]
# ## Lesson 4: average gradients
#
# Each rank has the gradient of its own slice. Their mean is the gradient of the global batch, and
# every rank must step by that.
#
# `hvd.DistributedOptimizer` wraps the optimizer. It starts an allreduce for each gradient as soon
# as the backward pass has made it, and `backward()` returns with the averages.

# %%
model = build_model(seed=hvd.rank())
optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

# %% [markdown]
# ## Lesson 5: broadcast
#
# Equal steps keep the ranks equal only if they start equal. Each has just drawn its own random
# weights, so rank 0 sends its own to the rest. After a resume it must send the optimizer's state
# as well.


# %%
def show_a_weight(when: str) -> None:
    values = everyone(weights(model)[0], when)
    print(f"one weight on each rank, {when}:", *(f"{value:+.4f}" for value in values))


show_a_weight("before")
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
show_a_weight("after")

# %% [markdown]
# ## Train
#
# The loop is the same as before. For brevity every rank validates on all the digits here; the
# full script shares that work out too.

# %%
history = train(model, optimizer, shard)

# %% [markdown]
# A falling loss proves little, as it also falls when the ranks drift apart. Two checks prove
# more. The ranks must hold the same weights, to the bit. And those must be the weights of a twin:
# one process, without Horovod, that takes the global batches whole.

# %%
twin = build_model(seed=0)
optimizer = torch.optim.SGD(twin.parameters(), lr=rate, momentum=0.9)
twin_history = train(twin, optimizer, lambda epoch: shuffled(epoch, BATCH * hvd.size()))

# %%
replicas = everyone(weights(model), "weights")
print("the ranks are equal:  ", all(np.array_equal(w, replicas[0]) for w in replicas))
print("and equal to the twin:", np.allclose(replicas[0], weights(twin), rtol=0, atol=1e-4))

# %% [markdown]
# ## Curves and digits
#
# The ranks' curve lies on the twin's. Plain training has a smaller batch and takes another path,
# to about the same place.

# %%
runs = [
    (plain_history, f"plain, batch {BATCH}", "s:"),
    (history, f"{hvd.size()} rank(s), batch {BATCH} each", "o-"),
    (twin_history, f"twin, batch {BATCH * hvd.size()}", "kx"),
]
figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
for column, title in enumerate(["validation loss", "validation accuracy"]):
    for run, label, style in runs:
        axes[column].plot(range(1, EPOCHS + 1), np.array(run)[:, column], style, label=label)
    axes[column].set(title=title, xlabel="epoch", xticks=range(1, EPOCHS + 1))
axes[0].legend()
plt.show()

# %% [markdown]
# Here is what the model reads in the first digits that it never trained on. A mistake is red,
# with the right answer in brackets.

# %%
guesses = predict(model, val_images).argmax(1)
figure, axes = plt.subplots(3, 12, figsize=(8, 2.8), layout="constrained")
for ax, image, guess, label in zip(axes.flat, val_images, guesses, val_labels, strict=False):
    right = guess == label
    ax.imshow(image.squeeze(), cmap="gray_r")
    ax.set_title(guess if right else f"{guess} ({label})", color="black" if right else "red")
    ax.axis("off")
plt.show()

# %% [markdown]
# A rank that leaves takes the job down with it, so all meet once more before they do.

# %%
print("finished:", everyone(hvd.rank(), "the end"))
if hvd.size() > 1:  # in JupyterLab, stay ready to run a cell again
    hvd.shutdown()

# %% [markdown]
# ## Next
#
# [`pytorch_mnist.py`](../examples/pytorch/pytorch_mnist.py) has these five lessons, and adds
# warm-up, shared validation, checkpoints and guards: it is the one to copy. [Its
# README](../examples/pytorch/README.md#traps) lists this API's traps, and [Silent
# mistakes](silent_mistakes.ipynb) shows what happens when a lesson is left out.
