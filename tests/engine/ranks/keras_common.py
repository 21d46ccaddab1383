"""A small model, each rank's data, and the comparison with one process, in Keras 2 or 3."""

import os

import horovod.keras
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf
from horovod.tensorflow import allgather_object

hvd.init()
keras = tf.keras
RANK, SIZE = hvd.rank(), hvd.size()
KERAS_2 = "TF_USE_LEGACY_KERAS" in os.environ
BATCH, STEPS = 2, 4
each_package = pytest.mark.parametrize("package", [hvd, horovod.keras], ids=["tf.keras", "keras"])


def build(seed=0, middle=None):
    """With sparse and dense gradients. The seed decides the weights."""
    rows = keras.Input((2,), dtype="int32")
    hidden = keras.layers.Flatten()(keras.layers.Embedding(7, 2)(rows))
    hidden = keras.layers.Dense(3, "tanh")(hidden)
    model = keras.Model(rows, keras.layers.Dense(1)(middle(hidden) if middle else hidden))
    draw = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(draw.normal(size=weight.shape).astype("float32"))
    return model


def line(seed=0):
    """One dense layer, which is quick to build and to trace."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    draw = np.random.default_rng(seed)
    model.set_weights([draw.normal(size=weight.shape) for weight in model.weights])
    return model


class TwoOptimizers(keras.Model):
    """A custom step with an optimizer for each weight, as a GAN has one for each network."""

    def __init__(self, seed=0):
        super().__init__()
        self.inner = line(seed)
        self(tf.ones((1, 2)))
        self.compile()
        self.for_the_kernel = keras.optimizers.Adam(0.1)
        self.for_the_rest = [keras.optimizers.SGD(0.1, momentum=0.9)]

    def call(self, rows):
        return self.inner(rows)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(batch[0])))
        pairs = list(zip(tape.gradient(loss, self.inner.weights), self.inner.weights))
        self.for_the_kernel.apply_gradients(pairs[:1])
        self.for_the_rest[0].apply_gradients(pairs[1:])
        return {"loss": loss}


def data(rank=None):
    """One rank's, or all, in an order in which one process's batch is that of all ranks."""
    draw = np.random.default_rng(1)
    rows = draw.integers(7, size=(STEPS, SIZE, BATCH, 2), dtype="int32")
    targets = draw.normal(size=(STEPS, SIZE, BATCH, 1)).astype("float32")
    chosen = slice(None) if rank is None else rank
    return rows[:, chosen].reshape(-1, 2), targets[:, chosen].reshape(-1, 1)


def fit(model, rank=RANK, passes=1, **options):
    batch_size = BATCH * passes * (SIZE if rank is None else 1)
    return model.fit(*data(rank), batch_size=batch_size, shuffle=False, verbose=0, **options)


def as_one_process(optimizer, model=None, **options):
    model = model or build()
    model.compile(optimizer, "mse")
    fit(model, None, **options)
    return model


def assert_equal_weights(model, expected, tolerance=1e-5):
    assert len(model.weights) == len(expected.weights)
    for ours, theirs in zip(model.get_weights(), expected.get_weights()):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    everyones = allgather_object([weight.tolist() for weight in model.get_weights()])
    assert everyones == [everyones[0]] * SIZE
