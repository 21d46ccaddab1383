"""Writes a checkpoint of format 1 without the examples' help. Runs in a framework's environment.

Users hold such files, so this layout never changes: a new format gets a writer of its own.
"""

import json
import sys
from pathlib import Path

import numpy as np

from tests.support.reference import random_weights

METRICS = {
    "epoch": 1,
    "step": 10,
    "world_size": 4,
    "lr": 0.012,
    "train_loss": 2.5,
    "val_loss": 2.25,
    "val_accuracy": 0.125,
    "val_samples": 1001,
    "images_per_second": 1000.0,
}


def write_pytorch(folder, run, weights, velocity):
    import torch

    keys = [f"{layer}.{kind}" for layer in (1, 4, 8, 10) for kind in ("weight", "bias")]
    model = dict(zip(keys, map(torch.from_numpy, weights.values())))
    # PyTorch keeps a sum of gradients where the others keep a step.
    sums = [torch.from_numpy(array / -METRICS["lr"]) for array in velocity.values()]
    optimizer = {index: {"momentum_buffer": array} for index, array in enumerate(sums)}
    torch.save({**run, "model": model, "optimizer": optimizer}, folder / "checkpoint.pt")


def write_tensorflow(folder, run, weights, velocity):
    import h5py

    def channels_last(name, array):
        if name == "dense1_weight":  # it follows a flattening, whose order differs
            array = array.reshape(128, 32, 4, 4).transpose(0, 2, 3, 1).reshape(128, 512)
        return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T

    layers = ("conv2d", "conv2d_1", "dense", "dense_1")
    with h5py.File(folder / "checkpoint.weights.h5", "w") as file:
        file.attrs["run"] = json.dumps(run)
        file["optimizer/vars/0"] = np.int64(METRICS["step"])
        file["optimizer/vars/1"] = np.float32(METRICS["lr"])
        for index, name in enumerate(weights):
            file[f"layers/{layers[index // 2]}/vars/{index % 2}"] = channels_last(
                name, weights[name]
            )
            file[f"optimizer/vars/{index + 2}"] = channels_last(name, velocity[name])


def write_mxnet(folder, run, weights, velocity):
    import mxnet as mx

    arrays = {**weights, **{f"{name}:0": array for name, array in velocity.items()}}
    arrays["run"] = np.frombuffer(json.dumps(run).encode(), np.uint8)
    arrays = {name: mx.nd.array(array, dtype=array.dtype) for name, array in arrays.items()}
    mx.nd.save(str(folder / "checkpoint.params"), arrays)


def write(framework, folder, speed=0.0, version=1):
    """The weights are random_weights(0), and `speed` scales the optimizer's state."""
    writer = {"pytorch": write_pytorch, "tensorflow": write_tensorflow, "mxnet": write_mxnet}
    folder.mkdir(parents=True, exist_ok=True)
    run = {"format": version, "metrics": METRICS}
    writer[framework](folder, run, random_weights(0), random_weights(1, speed))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
