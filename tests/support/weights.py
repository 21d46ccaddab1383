"""A checkpoint's weights as NumPy arrays. As a program, it runs in a framework's environment."""

import sys

import numpy as np

from tests.support.jobs import hvdbook


def read_pytorch(path):
    import torch

    saved = torch.load(path)
    scale = {"loss_scale": saved["scaler"]["scale"]} if saved["scaler"] else {}
    return {name: array for name, array in saved["model"].items() if array.ndim} | scale


def read_tensorflow(path):
    import h5py

    arrays = {}
    with h5py.File(path) as file:
        file["layers"].visititems(
            lambda name, item: arrays.update({name: item[()]} if hasattr(item, "shape") else {})
        )
        if "inner_optimizer" in file["optimizer"]:
            arrays["loss_scale"] = file["optimizer/vars/3"][()]
    return arrays


def read_mxnet(path):
    import json

    import mxnet as mx

    arrays = {name: array.asnumpy() for name, array in mx.nd.load(path).items() if ":" not in name}
    scaler = json.loads(arrays.pop("run").tobytes()).get("scaler")
    return arrays | ({"loss_scale": scaler["_next_loss_scale"]} if scaler else {})


def checkpoint(folder):
    (path,) = folder.glob("checkpoint.*")
    return path


def weights(script, folder):
    """With BatchNorm's statistics, and the `loss_scale` of a run in mixed precision."""
    out = folder / "weights.npz"
    command = ["python", "-m", __name__, script.framework, checkpoint(folder), out]
    hvdbook("exec", script.framework, "--", *command).ok()
    with np.load(out) as arrays:
        return dict(arrays)


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [name for name in ours if not np.array_equal(ours[name], theirs[name])]


def is_statistic(name):
    return "running_" in name or ("batch_normalization" in name and name[-1] in "23")


if __name__ == "__main__":
    np.savez(sys.argv[3], **globals()[f"read_{sys.argv[1]}"](sys.argv[2]))
