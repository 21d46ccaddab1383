"""SyncBatchNormalization, against Keras's BatchNormalization on the batches of all ranks."""

from dataclasses import dataclass, field

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.engine.ranks.keras_common import KERAS_2, RANK, SIZE, keras


@dataclass(frozen=True)
class Mode:
    options: dict = field(default_factory=dict)
    training: bool = True
    shape: tuple[int, ...] = (3,)
    first_rank_has: int = 1  # each further rank has two samples more
    masked: bool = False
    compiled: bool = False
    tolerance: float = 1e-4


MODES = {
    "training": Mode(),
    "in a graph": Mode(compiled=True, shape=(2, 3), masked=True),
    "inference": Mode(training=False),
    "frozen": Mode({"trainable": False}),
    "an empty batch": Mode(first_rank_has=0),
    "masked": Mode(shape=(4, 3), masked=True),
    "channels first": Mode({"axis": 1}, shape=(3, 2, 2)),
    "no scale or centre": Mode({"scale": False, "center": False}),
    "renorm": Mode({"renorm": True}),
    "float64": Mode({"dtype": "float64"}, tolerance=1e-9),
    "mixed_float16": Mode({"dtype": "mixed_float16"}, tolerance=1e-2),
    "mixed_bfloat16": Mode({"dtype": "mixed_bfloat16"}, tolerance=5e-2),
}


def batch_of(mode, rank):
    """The inputs, a mask, and the weight of each output in the loss."""
    draw = np.random.default_rng(rank)
    shape = (mode.first_rank_has + 2 * rank, *mode.shape)
    return draw.normal(5, 2, shape), draw.random(shape[:-1]) < 0.7, draw.normal(size=shape)


def observe(layer, mode, batch):
    """What has a row for each sample, and the gradients of the layer's weights."""
    layer.build((None, *mode.shape))
    inputs, mask, weights = map(tf.constant, batch)
    trained = [each if KERAS_2 else each.value for each in layer.trainable_weights]

    def step(inputs):
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                cast = tf.cast(inputs, layer.compute_dtype)
                outputs = layer(cast, training=mode.training, mask=mask if mode.masked else None)
                outputs = tf.cast(outputs, tf.float64)
                loss = tf.reduce_sum(weights * tf.sin(outputs))
            first, *of_the_weights = inner.gradient(loss, [inputs, *trained])
            penalty = tf.reduce_sum(tf.square(first))
        return [outputs, first, outer.gradient(penalty, inputs)], of_the_weights

    return (tf.function(step, autograph=False) if mode.compiled else step)(inputs)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_outputs_gradients_and_statistics(mode):
    ours = hvd.SyncBatchNormalization(momentum=0.5, **mode.options)
    # Keras 2's fused kernel keeps the unbiased variance, unlike its own synchronized layer.
    unfused = {"fused": False} if KERAS_2 else {}
    plain = keras.layers.BatchNormalization(momentum=0.5, **mode.options, **unfused)
    whole = [np.concatenate(each) for each in zip(*(batch_of(mode, r) for r in range(SIZE)))]
    rows, gradients = observe(ours, mode, batch_of(mode, RANK))
    expected_rows, expected_gradients = observe(plain, mode, whole)

    got = [*map(hvd.allgather, rows), *(hvd.allreduce(each, op=hvd.Sum) for each in gradients)]
    expected = [*expected_rows, *expected_gradients]
    for one, other in zip(got + ours.get_weights(), expected + plain.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=mode.tolerance * np.abs(other).max(initial=1))


def test_one_rank_validates_alone():
    layers = [hvd.SyncBatchNormalization(), hvd.SyncBatchNormalization(trainable=False)]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile("sgd", "mse")
    ones = np.ones((2, 1), "float32")
    if RANK == 0:
        loss = model.evaluate(ones, 0 * ones, verbose=0)
        assert loss == pytest.approx(1 / 1.001**2)
        np.testing.assert_allclose(layers[1](ones, training=True), 1 / 1.001**0.5, rtol=1e-6)
    assert hvd.allreduce(tf.ones(()), op=hvd.Sum) == SIZE


def test_the_synchronized_layers_of_keras_span_the_ranks():
    layers = [keras.layers.BatchNormalization(momentum=0, synchronized=True)]
    if KERAS_2:
        layers.append(keras.layers.experimental.SyncBatchNormalization(momentum=0))
    for layer in layers:
        layer(tf.fill((1, 1), float(RANK)), training=True)
        assert layer.moving_mean.numpy() == pytest.approx([(SIZE - 1) / 2])


@pytest.mark.skipif(not KERAS_2, reason="Keras 3 has no virtual batches")
def test_virtual_batches_are_refused():
    with pytest.raises(ValueError, match="cannot span the ranks"):
        hvd.SyncBatchNormalization(virtual_batch_size=2)(tf.ones((4, 1)), training=True)
