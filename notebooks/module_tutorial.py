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
#     display_name: Horovod (mxnet)
#     language: python
#     name: hvdbook-mxnet
# ---

# %% [markdown]
# # From one process to many in MXNet Module
#
# In this notebook you train a small network on digits in the ordinary way. You then add the five
# lessons that make the training data-parallel, and check that many processes learn exactly what
# one process would.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `module_tutorial.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab mxnet -np 2 --no-cuda
# ```

# %%
import contextlib
import gzip
import io
import logging
import os
import warnings
from collections.abc import Callable

os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"  # or every bind prints a notice
os.environ["OMP_NUM_THREADS"] = "1"  # the ranks share this machine's cores. MXNet reads it once

import horovod.mxnet as hvd
import matplotlib.pyplot as plt
import mxnet as mx
import numpy as np

# fit() would warn that the module is set up already, and that Horovod has rescaled the gradients.
logging.getLogger().setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "Parameters already initialized|Optimizer created manually")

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
# The network is a small LeNet. Its tanh and average pooling are smooth, so rounding differences
# stay small. That lets us compare two runs weight by weight at the end.

# %%
BATCH = 32  # for each rank
EPOCHS = 3
LEARNING_RATE = 0.02  # for one process
device = mx.cpu()


def build_model(seed: int, batch_size: int = BATCH) -> mx.mod.Module:
    mx.random.seed(seed)
    x = mx.sym.Variable("data")
    for name, channels in (("conv1", 6), ("conv2", 16)):
        x = mx.sym.Convolution(x, num_filter=channels, kernel=(5, 5), name=name).tanh()
        x = mx.sym.Pooling(x, pool_type="avg", kernel=(2, 2), stride=(2, 2))
    x = mx.sym.FullyConnected(x.flatten(), num_hidden=64, name="dense1").tanh()
    x = mx.sym.FullyConnected(x, num_hidden=10, name="dense2")
    model = mx.mod.Module(mx.sym.SoftmaxOutput(x, name="softmax"), context=device)
    model.bind([("data", (batch_size, 1, 28, 28))], [("softmax_label", (batch_size,))])
    model.init_params(mx.init.Xavier())
    return model


def predict(model: mx.mod.Module, images: np.ndarray) -> np.ndarray:
    """The probability of each digit, with one row for each image."""
    data = mx.io.NDArrayIter(images, batch_size=model.data_shapes[0].shape[0])
    return model.predict(data).asnumpy()


def weights(model: mx.mod.Module) -> np.ndarray:
    return np.concatenate([w.asnumpy().ravel() for _, w in sorted(model.get_params()[0].items())])


# %% [markdown]
# The training loop takes the optimizer and the batches as arguments, because only those two will
# change.


# %%
def shuffled(epoch: int, batch_size: int = BATCH) -> np.ndarray:
    """The indices of an epoch's samples, with one row for each step."""
    order = np.random.default_rng(epoch).permutation(len(labels))
    return order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)


def validate(model: mx.mod.Module, epoch: int) -> tuple[float, float]:
    probabilities = predict(model, val_images)
    loss = -np.log(probabilities[np.arange(len(val_labels)), val_labels]).mean()
    accuracy = (probabilities.argmax(1) == val_labels).mean()
    print(f"epoch {epoch + 1}  val loss {loss:.3f}  accuracy {accuracy:.1%}")
    return loss, accuracy


def train(model: mx.mod.Module, optimizer: mx.optimizer.Optimizer, batches: Callable) -> list:
    history = []
    model.init_optimizer(kvstore=None, optimizer=optimizer)
    for epoch in range(EPOCHS):  # an epoch at a time, so that the order of the data is ours
        order, batch_size = batches(epoch).ravel(), batches(epoch).shape[1]
        data = mx.io.NDArrayIter(images[order], labels[order], batch_size)
        model.fit(data, begin_epoch=epoch, num_epoch=epoch + 1)
        history.append(validate(model, epoch))
    return history


# %%
plain = build_model(seed=0)
sgd = mx.optimizer.SGD(learning_rate=LEARNING_RATE, momentum=0.9, rescale_grad=1 / BATCH)
plain_history = train(plain, sgd, shuffled)

# %% [markdown]
# ## Lesson 1: init
#
# The launcher, `horovodrun`, starts several copies of one program. So far each copy has trained
# alone, and all of them did the same work. `hvd.init()` connects the copies and gives each one a
# number, its *rank*.
#
# This page shows what rank 0 prints. To show the other ranks too, the function `everyone` gathers
# a value from each of them.

# %%
hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")


def everyone(value: object, name: str) -> list:
    return hvd.allgather_object(value, name=name)


print("ranks:", everyone(hvd.rank(), "rank"))

# %% [markdown]
# ## Lesson 2: pin the device
#
# By default, every process on a host uses GPU 0, and the other GPUs stay idle. The *local rank*
# numbers the processes of one host from 0, so each process can use it as the number of its own
# GPU.

# %%
if hvd.cuda_built() and mx.context.num_gpus() > 0:
    device = mx.gpu(hvd.local_rank())
print("devices:", everyone(str(device), "device"))

# %% [markdown]
# ## Shard the data
#
# More processes help only if they see different samples. All ranks shuffle the data in the same
# way and cut it into the same *global batches*. Each rank then takes its own slice of every global
# batch. No sample is seen twice, and all ranks take the same number of steps. The second point
# matters: a rank with one extra step would wait for the others for ever.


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
# N ranks take N times fewer steps in an epoch, so each step must go N times as far. With many
# ranks, the learning rate has to rise to that value gradually. The [notebook on
# warm-up](learning_rate.ipynb) shows why.

# %%
scaled_learning_rate = LEARNING_RATE * hvd.size()
print(f"{LEARNING_RATE} becomes {scaled_learning_rate:g}")

# %% [markdown]
# ## Lesson 4: average gradients
#
# Each rank computes the gradient of its own slice. The mean of those gradients is the gradient of
# the global batch, and every rank must use that mean for its step.
#
# `hvd.DistributedOptimizer` wraps the optimizer, and an allreduce replaces the kvstore. You still
# compute `rescale_grad` from the batch size of one rank, because Horovod divides by the number of
# ranks itself.
#
# Always give the module this wrapped object. If you give it a name, as in
# `fit(optimizer="sgd")`, it makes an optimizer of its own. The Cookbook's build wraps that one for
# you, but on a stock Horovod each rank trains alone, without any warning.

# %%
model = build_model(seed=hvd.rank())
sgd = mx.optimizer.SGD(learning_rate=scaled_learning_rate, momentum=0.9, rescale_grad=1 / BATCH)
optimizer = hvd.DistributedOptimizer(sgd)

# %% [markdown]
# ## Lesson 5: broadcast
#
# Equal steps keep the ranks equal only if they start equal. Each rank has just drawn its own
# random weights, so rank 0 sends its weights to the others. After it loads a checkpoint, it must
# send the optimizer's state as well.


# %%
def show_a_weight(when: str) -> None:
    values = everyone(weights(model)[-1], when)
    print(f"one weight on each rank, {when}:", *(f"{value:+.4f}" for value in values))


show_a_weight("before")
parameters, statistics = model.get_params()
hvd.broadcast_parameters({**parameters, **statistics}, root_rank=0)
model.set_params(parameters, statistics)  # those were copies: put them to work
show_a_weight("after")

# %% [markdown]
# ## Train
#
# The training loop is the same as before. To keep the notebook short, every rank validates on all
# the images. The full script shards that work too.

# %%
history = train(model, optimizer, shard)

# %% [markdown]
# A falling loss proves little, because the loss also falls when the ranks drift apart. Two checks
# prove more. First, the ranks must hold exactly the same weights. Second, those must be the
# weights of a *reference*: one process, without Horovod, that trains on the whole global batches.

# %%
global_batch = BATCH * hvd.size()
reference = build_model(seed=0, batch_size=global_batch)
sgd = mx.optimizer.SGD(
    learning_rate=scaled_learning_rate, momentum=0.9, rescale_grad=1 / global_batch
)
reference_history = train(reference, sgd, lambda epoch: shuffled(epoch, global_batch))

# %%
replicas = everyone(weights(model), "weights")
print("the ranks are equal:       ", all(np.array_equal(w, replicas[0]) for w in replicas))
print(
    "and equal to the reference:", np.allclose(replicas[0], weights(reference), rtol=0, atol=1e-4)
)

# %% [markdown]
# ## Curves and digits
#
# The curve of the ranks lies on top of the reference's curve. The plain training used a smaller
# batch, so it takes another path to about the same result.

# %% mystnb={"image": {"alt": "Validation loss and accuracy over three epochs. The curve of two ranks lies exactly on that of the single-process reference, and plain training ends close to both."}}
runs = [
    (plain_history, f"plain, batch {BATCH}", "s:"),
    (history, f"{hvd.size()} rank(s), batch {BATCH} each", "o-"),
    (reference_history, f"reference, batch {BATCH * hvd.size()}", "kx"),
]
figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
for column, title in enumerate(["validation loss", "validation accuracy"]):
    for run, label, style in runs:
        axes[column].plot(range(1, EPOCHS + 1), np.array(run)[:, column], style, label=label)
    axes[column].set(title=title, xlabel="epoch", xticks=range(1, EPOCHS + 1))
axes[0].legend()
plt.show()

# %% [markdown]
# These are the model's predictions for the first validation images. A wrong prediction is red,
# with the right digit in brackets.

# %% mystnb={"image": {"alt": "A grid of 36 handwritten digits with the predicted digit above each. Nearly all predictions are right; a wrong one is red."}}
guesses = predict(model, val_images).argmax(1)
figure, axes = plt.subplots(3, 12, figsize=(8, 2.8), layout="constrained")
for ax, image, guess, label in zip(axes.flat, val_images, guesses, val_labels, strict=False):
    right = guess == label
    ax.imshow(image.squeeze(), cmap="gray_r")
    ax.set_title(guess if right else f"{guess} ({label})", color="black" if right else "red")
    ax.axis("off")
plt.show()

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
# ### Exercise 1: validate on shards
#
# Suppose that each rank has validated its own shard, and that the shards differ in size. Each rank
# knows how many images it got right, and how many it counted. Return the accuracy over all the
# shards, on every rank.


# %% tags=["answer"]
def overall_accuracy(right: int, counted: int) -> float:
    return right / counted  # Your code here. This is only the accuracy of one rank.


# %% tags=["check"]
shards = [(9, 10)] + [(50, 100)] * (hvd.size() - 1)  # each rank's right and counted
truth = sum(right for right, _ in shards) / sum(counted for _, counted in shards)
answer = overall_accuracy(*shards[hvd.rank()])
verdict(abs(answer - truth) < 1e-6, "Add up both numbers over the ranks, and divide last.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def overall_accuracy(right: int, counted: int) -> float:
#     totals = hvd.allreduce(mx.nd.array([right, counted], dtype="int64"), average=False)
#     all_right, all_counted = totals.asnumpy()
#     return all_right / all_counted
# ```
#
# A mean of the ranks' accuracies would give the shard of 10 images as much weight as a shard of
# 100.
#
# </details>

# %% [markdown]
# ### Exercise 2: make the training distributed
#
# The function below prepares the training of one process. Add lessons 3, 4 and 5 to it, without
# looking back if you can. The check trains for a few steps on the shards, and compares the result
# with a reference.


# %% tags=["answer"]
def prepare() -> tuple[mx.mod.Module, mx.optimizer.Optimizer]:
    model = build_model(seed=hvd.rank())
    optimizer = mx.optimizer.SGD(learning_rate=LEARNING_RATE, momentum=0.9, rescale_grad=1 / BATCH)
    # Your code here.
    return model, optimizer


# %% tags=["check"]
with contextlib.redirect_stdout(io.StringIO()):  # hides the lines that train prints
    yours, your_optimizer = prepare()
    train(yours, your_optimizer, lambda epoch: shard(epoch)[:3])
    expected = build_model(seed=0, batch_size=global_batch)
    optimizer = mx.optimizer.SGD(
        learning_rate=scaled_learning_rate, momentum=0.9, rescale_grad=1 / global_batch
    )
    train(expected, optimizer, lambda epoch: shuffled(epoch, BATCH * hvd.size())[:3])
is_equal = np.allclose(weights(yours), weights(expected), rtol=0, atol=1e-5)
verdict(is_equal, "Scale the learning rate, average the gradients, and broadcast.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def prepare() -> tuple[mx.mod.Module, mx.optimizer.Optimizer]:
#     model = build_model(seed=hvd.rank())
#     scaled = LEARNING_RATE * hvd.size()
#     optimizer = mx.optimizer.SGD(learning_rate=scaled, momentum=0.9, rescale_grad=1 / BATCH)
#     optimizer = hvd.DistributedOptimizer(optimizer)
#     parameters, statistics = model.get_params()
#     hvd.broadcast_parameters({**parameters, **statistics}, root_rank=0)
#     model.set_params(parameters, statistics)
#     return model, optimizer
# ```
#
# Leave out any one of the three lessons, and the check fails again.
#
# </details>

# %% [markdown]
# ## Next
#
# [`module_mnist.py`](../examples/mxnet/module_mnist.py) is the script to copy. It has these five
# lessons, and adds a warm-up, sharded validation, checkpoints and error checks. [Its
# README](../examples/mxnet/README.md#traps) lists the traps of this API. [Silent
# mistakes](silent_mistakes.ipynb) shows what happens when a lesson is left out.
