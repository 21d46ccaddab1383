"""The five lessons in Keras, and nothing else.

    python3 -m hvdbook run keras_minimal --no-cuda

Expect about 93% accuracy on the shipped sample. It runs under Keras 3, and with
TF_USE_LEGACY_KERAS=1 under Keras 2, which stock Horovod needs.
"""

import argparse
import gzip
import sys
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

BATCH_SIZE = 32  # per process
LEARNING_RATE = 0.02  # for one process


def read_digits(name: str, header_bytes: int) -> np.ndarray:
    """Read a file of the shipped MNIST sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        path = folder / "data/mnist-sample" / f"{name}-ubyte.gz"
        if path.exists():
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    sys.exit("There is no data/mnist-sample. `hvdbook new` copies a script with its data.")


def load(split: str) -> tf.data.Dataset:
    images = read_digits(f"{split}-images-idx3", 16).reshape(-1, 784)
    labels = read_digits(f"{split}-labels-idx1", 8)
    return tf.data.Dataset.from_tensor_slices((images / np.float32(255), labels))


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10, help="passes over the data")
parser.add_argument("--no-cuda", action="store_true", help="train on the CPU")
args = parser.parse_args()

# Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
hvd.init()

# Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not args.no_cuda else []
tf.config.set_visible_devices([gpus[hvd.local_rank()]] if gpus else [], "GPU")
for gpu in tf.config.get_visible_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)  # otherwise no memory is left for NCCL

# Horovod: each rank trains on its own shard of the data, and all shards have the same size.
training = load("train")
share = len(training) // hvd.size()
mine = training.shard(hvd.size(), hvd.rank()).take(share)
batches = mine.shuffle(share).batch(BATCH_SIZE, drop_remainder=True)

model = tf.keras.Sequential(
    [
        tf.keras.Input((784,)),
        tf.keras.layers.Dense(128, activation="relu"),
        tf.keras.layers.Dense(10),
    ]
)

# Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch.
sgd = tf.keras.optimizers.SGD(LEARNING_RATE * hvd.size(), momentum=0.9)

# Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
optimizer = hvd.DistributedOptimizer(sgd)
# Keras 3 updates weights in `apply`. If Horovod has not overridden it, nothing is averaged.
is_keras_3 = hasattr(sgd, "apply")
if is_keras_3 and type(optimizer).apply is type(sgd).apply:
    sys.exit("This Horovod cannot average under Keras 3. Set TF_USE_LEGACY_KERAS=1.")
loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss, metrics=["accuracy"])

# Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0)

# The batches are shuffled already.
model.fit(batches, epochs=args.epochs, callbacks=[broadcast], shuffle=False, verbose=0)

if hvd.rank() == 0:  # Horovod: all ranks have the same model, so only one evaluates and prints
    _, accuracy = model.evaluate(load("t10k").batch(BATCH_SIZE), verbose=0)
    print(f"accuracy {accuracy:.1%}")
