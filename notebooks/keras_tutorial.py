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
# We train a small network on digits in the plain way, add the five lessons that make it
# data-parallel, and check that many processes learn exactly what one would.
#
# The stored outputs are from two processes. In JupyterLab the notebook is one, and every cell
# still runs. To see it on more:
#
# ```sh
# python3 -m hvdbook run keras_tutorial -np 3 --no-cuda
# ```

# %%
import gzip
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
# The network is a small LeNet. Its tanh and average pooling are smooth, so differences in
# rounding stay small, and two runs can be compared weight by weight at the end.

# %%
BATCH, EPOCHS, RATE = 32, 3, 0.02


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
    """The chance of each digit, a row an image."""
    return model(images).numpy()


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.get_weights()])


# %% [markdown]
# The training loop takes the optimizer and the batches as arguments. Those two are all that will
# change.


# %%
def shuffled(epoch: int, batch_size: int = BATCH) -> np.ndarray:
    """The indices of an epoch's samples, a row a step."""
    order = np.random.default_rng(epoch).permutation(len(labels))
    return order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)


def validate(model: keras.Model, epoch: int) -> tuple[float, float]:
    chances = predict(model, val_images)
    loss = -np.log(chances[np.arange(len(val_labels)), val_labels]).mean()
    accuracy = (chances.argmax(1) == val_labels).mean()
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
plain_history = train(plain, keras.optimizers.SGD(RATE, momentum=0.9), shuffled)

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
#
# TensorFlow settles its devices at first use, so a script makes this choice before it builds
# anything:
#
# ```python
# gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() else []
# tf.config.set_visible_devices(gpus[hvd.local_rank()] if gpus else [], "GPU")
# ```
#
# This notebook has trained already, and stays on the CPU.

# %%
print("local ranks:", everyone(hvd.local_rank(), "local rank"))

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
# One weight shows it. Start at w = 0 with the loss (w - x)² / 2 and a rate of 0.1, and let x be 1
# on rank 0 and 3 on rank 1. The gradients are -1 and -3, and their mean is -2, so one step should
# take both ranks to 0.2. On a lone rank, as in JupyterLab, it gives 0.1 with or without
# averaging. First, a plain optimizer:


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
# look wrong. `DistributedOptimizer` wraps the optimizer, and averages before each step.
#
# On a [stock Horovod](../docs/stock-horovod.md) with Keras 3, that wrapper **averages nothing, and
# says nothing**. This toy shows which you have. [The script](../examples/tensorflow/keras_mnist.py)
# averages in the optimizer's `apply`, which is right on both.

# %%
print("each rank's w:", one_step(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1))))

model = build_model(seed=hvd.rank())
optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(rate, momentum=0.9))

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
hvd.broadcast_variables(model.weights, root_rank=0)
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
optimizer = keras.optimizers.SGD(rate, momentum=0.9)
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
# [`keras_mnist.py`](../examples/tensorflow/keras_mnist.py) has these five lessons, and adds
# warm-up, shared validation, checkpoints and guards: it is the one to copy. [Its
# README](../examples/tensorflow/README.md#traps) lists this API's traps, and [Silent
# mistakes](silent_mistakes.ipynb) shows what happens when a lesson is left out.
