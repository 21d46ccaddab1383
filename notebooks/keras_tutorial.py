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
#     display_name: Horovod (tensorflow)
#     language: python
#     name: hvdbook-tensorflow
# ---

# %% [markdown]
# # From one process to many in Keras
#
# In this notebook you train a small network on digits in the ordinary way. You then add the five
# lessons that make the training data-parallel, and check that many processes learn exactly what
# one process would.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `keras_tutorial.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab tensorflow -np 2 --no-cuda
# ```

# %%
import contextlib
import gzip
import io
import os
from collections.abc import Callable

os.environ["KERAS_BACKEND"] = "tensorflow"  # Horovod's operations are TensorFlow's
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"  # or every rank prints TensorFlow's notices

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

# TensorFlow settles its devices and threads at first use. Lesson 2 comes back to this.
tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)

# %% [markdown]
# ## Plain training
#
# The data is a sample of MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges.


# %%
def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(f"../data/mnist-sample/{split}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = (read("images-idx3", 16).reshape(-1, 28, 28, 1) / 255 - 0.13) / 0.31  # standardised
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


def build_model(seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    return keras.Sequential([
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(6, kernel_size=5, activation="tanh"), keras.layers.AvgPool2D(2),
        keras.layers.Conv2D(16, kernel_size=5, activation="tanh"), keras.layers.AvgPool2D(2),
        keras.layers.Flatten(), keras.layers.Dense(64, activation="tanh"),
        keras.layers.Dense(10, activation="softmax"),
    ])  # fmt: skip


def predict(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """The probability of each digit, with one row for each image."""
    return model(images).numpy()


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.get_weights()])


# %% [markdown]
# The training loop takes the optimizer and the batches as arguments, because only those two will
# change.


# %%
def shuffled(epoch: int, batch_size: int = BATCH) -> np.ndarray:
    """The indices of an epoch's samples, with one row for each step."""
    order = np.random.default_rng(epoch).permutation(len(labels))
    return order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)


def validate(model: keras.Model, epoch: int) -> tuple[float, float]:
    probabilities = predict(model, val_images)
    loss = -np.log(probabilities[np.arange(len(val_labels)), val_labels]).mean()
    accuracy = (probabilities.argmax(1) == val_labels).mean()
    print(f"epoch {epoch + 1}  val loss {loss:.3f}  accuracy {accuracy:.1%}")
    return loss, accuracy


def train(model: keras.Model, optimizer: keras.Optimizer, batches: Callable) -> list:
    history = []
    # XLA cannot compile Horovod's operations, which are to come.
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=False)
    for epoch in range(EPOCHS):  # an epoch at a time, so that the order of the data is ours
        order, batch_size = batches(epoch).ravel(), batches(epoch).shape[1]
        model.fit(images[order], labels[order], batch_size, shuffle=False, verbose=0)
        history.append(validate(model, epoch))
    return history


# %%
plain = build_model(seed=0)
plain_history = train(plain, keras.optimizers.SGD(LEARNING_RATE, momentum=0.9), shuffled)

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
#
# TensorFlow fixes its devices the first time that it is used, so a script must choose the GPU
# before it builds anything. [The five lessons](../docs/concepts/lessons.md#2-pin-the-device) shows
# that code. This notebook has trained already, so it stays on the CPU.

# %%
print("local ranks:", everyone(hvd.local_rank(), "local rank"))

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
# A model with one weight shows the effect. Start at w = 0 with the loss (w - x)² / 2 and a
# learning rate of 0.1. Let x be 1 on rank 0 and 3 on rank 1. The gradients are -1 and -3, and
# their mean is -2, so one step should take both ranks to 0.2. First we try a plain optimizer.


# %%
def one_step(optimizer: keras.Optimizer) -> list:
    toy = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    toy.set_weights([np.zeros((1, 1))])
    toy.compile(optimizer, lambda x, w: (w - x) ** 2 / 2, jit_compile=False)
    toy.train_on_batch(np.ones((1, 1)), np.full((1, 1), 1 + 2 * hvd.rank()))
    return everyone(round(weights(toy).item(), 4), "w")


print("each rank's w:", one_step(keras.optimizers.SGD(0.1)))

# %% [markdown]
# Each rank followed its own gradient. In a real job the loss would still fall, and nothing would
# look wrong. `DistributedOptimizer` wraps the optimizer, and averages the gradients before each
# step.
#
# On a [stock Horovod](../docs/reference/stock-horovod.md) with Keras 3, that wrapper **averages
# nothing, and gives no warning**. This small test tells you which kind of build you have. [The
# full script](../examples/tensorflow/keras_mnist.py) repairs a stock Horovod's wrapper, so
# it works on both.

# %%
print("each rank's w:", one_step(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1))))

model = build_model(seed=hvd.rank())
optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(scaled_learning_rate, momentum=0.9))

# %% [markdown]
# ## Lesson 5: broadcast
#
# Equal steps keep the ranks equal only if they start equal. Each rank has just drawn its own
# random weights, so rank 0 sends its weights to the others. After it loads a checkpoint, it must
# send the optimizer's state as well.


# %%
def show_a_weight(when: str) -> None:
    values = everyone(weights(model)[0], when)
    print(f"one weight on each rank, {when}:", *(f"{value:+.4f}" for value in values))


show_a_weight("before")
hvd.broadcast_variables(model.weights, root_rank=0)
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
reference = build_model(seed=0)
optimizer = keras.optimizers.SGD(scaled_learning_rate, momentum=0.9)
reference_history = train(reference, optimizer, lambda epoch: shuffled(epoch, BATCH * hvd.size()))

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
#     totals = hvd.allreduce(tf.constant([right, counted]), op=hvd.Sum)
#     all_right, all_counted = totals.numpy()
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
def prepare() -> tuple[keras.Model, keras.Optimizer]:
    model = build_model(seed=hvd.rank())
    optimizer = keras.optimizers.SGD(LEARNING_RATE, momentum=0.9)
    # Your code here.
    return model, optimizer


# %% tags=["check"]
with contextlib.redirect_stdout(io.StringIO()):  # hides the lines that train prints
    yours, your_optimizer = prepare()
    train(yours, your_optimizer, lambda epoch: shard(epoch)[:3])
    expected = build_model(seed=0)
    optimizer = keras.optimizers.SGD(scaled_learning_rate, momentum=0.9)
    train(expected, optimizer, lambda epoch: shuffled(epoch, BATCH * hvd.size())[:3])
is_equal = np.allclose(weights(yours), weights(expected), rtol=0, atol=1e-5)
verdict(is_equal, "Scale the learning rate, average the gradients, and broadcast.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def prepare() -> tuple[keras.Model, keras.Optimizer]:
#     model = build_model(seed=hvd.rank())
#     optimizer = keras.optimizers.SGD(LEARNING_RATE * hvd.size(), momentum=0.9)
#     optimizer = hvd_keras.DistributedOptimizer(optimizer)
#     hvd.broadcast_variables(model.weights, root_rank=0)
#     return model, optimizer
# ```
#
# Leave out any one of the three lessons, and the check fails again.
#
# </details>

# %% [markdown]
# ## Next
#
# [`keras_mnist.py`](../examples/tensorflow/keras_mnist.py) is the script to copy. It has these
# five lessons, and adds a warm-up, sharded validation, checkpoints and error checks. [Its
# README](../examples/tensorflow/README.md#traps) lists the traps of this API. [Silent
# mistakes](silent_mistakes.ipynb) shows what happens when a lesson is left out.
