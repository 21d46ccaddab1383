"""The five lessons in PyTorch, and nothing else.

    python3 -m hvdbook run pytorch_minimal --no-cuda

Expect about 93% accuracy on the shipped sample.
"""

import argparse
import gzip
import sys
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH_SIZE = 32  # per process
LEARNING_RATE = 0.02  # for one process


def read_digits(name: str, header_bytes: int) -> np.ndarray:
    """Read a file of the shipped MNIST sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        path = folder / "data/mnist-sample" / f"{name}-ubyte.gz"
        if path.exists():
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    sys.exit("There is no data/mnist-sample. `hvdbook new` copies a script with its data.")


def load(split: str) -> TensorDataset:
    images = read_digits(f"{split}-images-idx3", 16).reshape(-1, 784)
    labels = read_digits(f"{split}-labels-idx1", 8)
    return TensorDataset(torch.tensor(images) / 255, torch.tensor(labels).long())


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10, help="passes over the data")
parser.add_argument("--no-cuda", action="store_true", help="train on the CPU")
args = parser.parse_args()

# Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
hvd.init()

# Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
device = torch.device("cpu")
if torch.cuda.is_available() and hvd.cuda_built() and not args.no_cuda:
    device = torch.device("cuda", hvd.local_rank())
    torch.cuda.set_device(device)
torch.set_num_threads(1)  # otherwise every rank starts one thread per core

# Horovod: the sampler gives each rank its own shard, and all shards have the same size.
training = load("train")
sampler = DistributedSampler(training, num_replicas=hvd.size(), rank=hvd.rank())
loader = DataLoader(training, BATCH_SIZE, sampler=sampler, drop_last=True)

model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)

# Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch.
optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE * hvd.size(), momentum=0.9)

# Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

# Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)  # otherwise every epoch has the same order
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()

if hvd.rank() == 0:  # Horovod: all ranks have the same model, so only one evaluates and prints
    images, labels = load("t10k").tensors
    model.eval()
    with torch.no_grad():
        answers = model(images.to(device)).argmax(1).cpu()
    accuracy = (answers == labels).float().mean()
    print(f"accuracy {accuracy:.1%}")
