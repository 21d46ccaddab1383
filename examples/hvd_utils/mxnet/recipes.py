"""What a short recipe in Gluon needs."""

from __future__ import annotations

import sys
from pathlib import Path

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from hvd_utils import devices, guards
from hvd_utils.mxnet.files import save_params
from hvd_utils.mxnet.state import weights_of


def pin_device(local_rank: int, no_cuda: bool) -> mx.Context:
    """Take this rank's GPU. gluon_mnist shows these steps in full."""
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not no_cuda else 0
    gpu = devices.choose_gpu(gpus, local_rank)
    guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    return mx.cpu() if gpu is None else mx.gpu(gpu)


def score_on(model: Block, images: NDArray, labels: NDArray) -> dict:
    logits = model(images)
    loss = -logits.log_softmax().pick(labels).mean().asscalar()
    correct = (logits.argmax(1) == labels).sum().asscalar()
    return {"val_loss": float(loss), "val_accuracy": int(correct) / len(labels)}


def save_model(model: Block, path: Path) -> None:
    """On the CPU, ReLU turns NaN into 0, so a model that has diverged can have a finite loss."""
    if not all(np.isfinite(weight).all() for weight in weights_of(model)):
        sys.exit("The weights are not finite, so they were not saved. Lower --lr.")
    save_params(model.save_parameters, path)
