"""The five lessons in MXNet Gluon, and nothing else.

    python3 -m hvdbook run gluon_minimal --no-cuda

Expect about 93% accuracy on the shipped sample.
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
from mxnet import gluon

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
training = gluon.data.ArrayDataset(*load("train"))
share = len(training) // hvd.size()
mine = training.shard(hvd.size(), hvd.rank()).take(share)
loader = gluon.data.DataLoader(mine, BATCH_SIZE, shuffle=True, last_batch="discard")

# With in_units, Gluon creates the weights now, instead of at the first batch.
model = gluon.nn.Sequential()
model.add(gluon.nn.Dense(128, activation="relu", in_units=784))
model.add(gluon.nn.Dense(10, in_units=128))
model.initialize(mx.init.Xavier(), device)
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()

# Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch.
optimizer = mx.optimizer.SGD(learning_rate=LEARNING_RATE * hvd.size(), momentum=0.9)

# Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
trainer = hvd.DistributedTrainer(model.collect_params(), optimizer)

# Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
hvd.broadcast_parameters(model.collect_params(), root_rank=0)

for _ in range(args.epochs):
    for images, labels in loader:
        with mx.autograd.record():
            logits = model(images.as_in_context(device))
            loss = cross_entropy(logits, labels.as_in_context(device))
        loss.backward()
        trainer.step(BATCH_SIZE)  # Horovod: this rank's batch size, not the global one
mx.nd.waitall()  # MXNet is asynchronous: wait for it to finish, or to raise its error

if hvd.rank() == 0:  # Horovod: all ranks have the same model, so only one evaluates and prints
    images, labels = load("t10k")
    answers = model(mx.nd.array(images, device)).argmax(1).asnumpy()
    accuracy = (answers == labels).mean()
    print(f"accuracy {accuracy:.1%}")
