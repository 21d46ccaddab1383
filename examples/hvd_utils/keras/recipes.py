"""What Keras's recipes share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from hvd_utils import cores, devices, guards
from hvd_utils.keras.files import WeightsInMemory
from hvd_utils.keras.training import set_threads, weights_of

MODEL = "model.weights.h5"


def pin_device(
    local_rank: int, no_cuda: bool, guard: Callable[[int | None], None] = guards.check_launch
) -> None:
    """Take this rank's GPU and its share of the cores. keras_mnist shows these steps in full."""
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    gpu = devices.choose_gpu(len(gpus), local_rank)
    tf.config.set_visible_devices([] if gpu is None else gpus[gpu], "GPU")
    if gpu is not None:
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    set_threads(cores.thread_count(hvd.local_size()))
    with tf.device("CPU"):  # on a shared GPU, NCCL would fail before the guard could explain
        guard(gpu)  # exits if the ranks are not connected, or share a GPU


def score_on(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> dict:
    """Evaluate on the whole validation set, which is small. The MNIST scripts shard it."""
    logits = model(images).numpy()
    accuracy = (logits.argmax(1) == labels).mean()
    return {"val_loss": float(model.loss(labels, logits)), "val_accuracy": float(accuracy)}


def save_weights(model: keras.Model, path: Path) -> None:
    """On the CPU, ReLU may turn NaN into 0, so a model that has diverged can have a finite loss."""
    if any(np.isnan(weight).any() for weight in weights_of(model)):
        sys.exit("The weights contain NaN, so they were not saved. Lower --lr.")
    WeightsInMemory(model).save(path)
