"""The five lessons in MXNet Module, and nothing else.

    python3 -m hvdbook run module_minimal --no-cuda

Expect about 93% accuracy on the shipped sample. fit() warns that the module is already set up, and
that Horovod has rescaled the gradients. Both warnings are harmless.
"""

import argparse
import gzip
import os
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # otherwise every rank starts one thread per core

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np

BATCH_SIZE = 32  # per process
LEARNING_RATE = 0.02  # for one process


def read_digits(name: str, header_bytes: int) -> np.ndarray:
    """Read a file of the shipped MNIST sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        path = folder / "data/mnist-sample" / f"{name}-ubyte.gz"
        if path.exists():
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    sys.exit("There is no data/mnist-sample. `hvdbook new` copies a script with its data.")


def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_digits(f"{split}-images-idx3", 16).reshape(-1, 784)
    labels = read_digits(f"{split}-labels-idx1", 8)
    return images / np.float32(255), labels


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10, help="passes over the data")
parser.add_argument("--no-cuda", action="store_true", help="train on the CPU")
args = parser.parse_args()

# Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
hvd.init()

# Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
device = mx.cpu()
if mx.context.num_gpus() and hvd.cuda_built() and not args.no_cuda:
    device = mx.gpu(hvd.local_rank())

# Horovod: each rank trains on its own shard of the data, and all shards have the same size.
images, labels = load("train")
share = len(labels) // hvd.size()
mine = slice(hvd.rank() * share, (hvd.rank() + 1) * share)
batches = mx.io.NDArrayIter(images[mine], labels[mine], BATCH_SIZE, shuffle=True)

hidden = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=128).relu()
logits = mx.sym.FullyConnected(hidden, num_hidden=10)
model = mx.mod.Module(mx.sym.SoftmaxOutput(logits, name="softmax"), context=device)
model.bind(batches.provide_data, batches.provide_label)
model.init_params(mx.init.Xavier())

# Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch.
rate = LEARNING_RATE * hvd.size()
sum_to_mean = 1 / BATCH_SIZE  # Horovod: this rank's batch size, not the global one
optimizer = mx.optimizer.SGD(learning_rate=rate, momentum=0.9, rescale_grad=sum_to_mean)

# Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
optimizer = hvd.DistributedOptimizer(optimizer)

# Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
weights, statistics = model.get_params()  # the statistics are BatchNorm's, if you add any
hvd.broadcast_parameters(weights | statistics, root_rank=0)
model.set_params(weights, statistics)

# Horovod: a kvstore would silently bypass the averaging. Pass the wrapped optimizer, not a name.
model.fit(batches, optimizer=optimizer, kvstore=None, num_epoch=args.epochs)
mx.nd.waitall()  # MXNet is asynchronous: wait for it to finish, or to raise its error

if hvd.rank() == 0:  # Horovod: all ranks have the same model, so only one evaluates and prints
    images, labels = load("t10k")
    probabilities = model.predict(mx.io.NDArrayIter(images, labels, BATCH_SIZE))
    accuracy = (probabilities.argmax(1).asnumpy() == labels).mean()
    print(f"accuracy {accuracy:.1%}")
