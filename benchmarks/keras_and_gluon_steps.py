"""The ranks' side of link.py for Keras and Gluon: a step of ResNet-50, with and without averaging.

python keras_and_gluon_steps.py keras|gluon TURNS
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import numpy as np

from benchmarks.stopwatch import Step, report, take_turns

BATCH, SIDE, CLASSES = 32, 64, 1000
ARMS = ("defaults", "no communication")


def keras_step(hvd: Any, arm: str) -> Step:
    import keras

    model = keras.applications.ResNet50(weights=None, input_shape=(SIDE, SIDE, 3))
    optimizer = keras.optimizers.SGD(1e-4, momentum=0.9)
    if arm == "defaults":
        optimizer = hvd.DistributedOptimizer(optimizer)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=False)
    rng = np.random.default_rng(0)
    images = rng.random((BATCH, SIDE, SIDE, 3), np.float32)
    labels = rng.integers(CLASSES, size=BATCH)
    return lambda: model.train_on_batch(images, labels)


def gluon_step(hvd: Any, arm: str) -> Step:
    import mxnet as mx

    model = mx.gluon.model_zoo.vision.resnet50_v1()
    model.initialize(mx.init.Xavier())
    model.hybridize()
    images = mx.nd.random.uniform(shape=(BATCH, 3, SIDE, SIDE))
    labels = mx.nd.random.randint(0, CLASSES, BATCH).astype("float32")
    model(images)  # the first batch creates the weights
    new_trainer = hvd.DistributedTrainer if arm == "defaults" else mx.gluon.Trainer
    trainer = new_trainer(model.collect_params(), "sgd", {"learning_rate": 1e-4, "momentum": 0.9})
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    def step() -> None:
        with mx.autograd.record():
            loss = cross_entropy(model(images), labels)
        loss.backward()
        trainer.step(BATCH)
        mx.nd.waitall()

    return step


def main() -> None:
    api, turns = sys.argv[1:3]
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_NUM_INTRAOP_THREADS="1")  # as our scripts do
    hvd = importlib.import_module("horovod.tensorflow" if api == "keras" else "horovod.mxnet")
    hvd.init()
    new_step = keras_step if api == "keras" else gluon_step
    report(take_turns({arm: new_step(hvd, arm) for arm in ARMS}, int(turns), hvd), hvd)


if __name__ == "__main__":
    main()
