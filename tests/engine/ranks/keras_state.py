"""Callbacks, saved models, and the collectives of the Keras packages."""

import json
import os
import subprocess
import sys

import horovod.keras
import horovod.tensorflow
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.engine.ranks.keras_common import (
    RANK,
    SIZE,
    STEPS,
    as_one_process,
    assert_equal_weights,
    build,
    data,
    each_package,
    fit,
    keras,
    line,
)


def adam():
    return keras.optimizers.Adam(0.05, epsilon=1e-3)


@pytest.fixture(scope="module")
def after_two_epochs():
    return as_one_process(adam(), epochs=2)


def distributed(optimizer=None):
    return hvd.DistributedOptimizer(optimizer or adam())


@each_package
def test_the_broadcast_comes_before_the_first_gradient(package, after_two_epochs):
    """Only the root has trained, as after a resume."""
    model = build(seed=RANK) if RANK != 1 else as_one_process(adam())
    model.compile(distributed(model.optimizer if RANK == 1 else None), "mse")
    fit(model, callbacks=[package.callbacks.BroadcastGlobalVariablesCallback(1)])
    assert_equal_weights(model, after_two_epochs)


def test_a_model_that_the_first_step_builds_is_broadcast_then():
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(RANK))

        def call(self, rows):
            return self.layer(tf.cast(rows, "float32"))

    model = Lazy()
    model.compile(distributed(), "mse")
    fit(model, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_equal_weights(model, model)


@each_package
def test_metrics_are_averaged_and_the_best_model_is_saved(package, tmp_path):
    model = build()
    model.compile(distributed(keras.optimizers.SGD(0.0)), "mse")
    best = package.callbacks.BestModelCheckpoint()
    best.filepath = str(tmp_path / "best.keras")
    callbacks = [package.callbacks.MetricAverageCallback(), best]
    history = fit(model, callbacks=callbacks, validation_data=None if RANK else data(1)).history
    assert history["loss"] == pytest.approx([model.evaluate(*data(), verbose=0)], rel=1e-5)
    assert history["val_loss"] == pytest.approx([model.evaluate(*data(1), verbose=0)], rel=1e-5)
    assert os.path.exists(best.filepath)


@each_package
def test_warm_up_and_schedule_with_momentum_correction(package, capsys):
    """With a constant gradient of 1, the corrected velocity is the rate times 1, 1.5, 1.75, ..."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.2, momentum=0.5))
    model.compile(optimizer, lambda _, output: output)
    callbacks = [
        package.callbacks.LearningRateWarmupCallback(0.2, warmup_epochs=1),
        package.callbacks.LearningRateScheduleCallback(0.1, multiplier=0.5, start_epoch=1),
    ]
    history = fit(model, epochs=3, callbacks=callbacks).history
    assert history["lr"] == pytest.approx([0.2, 0.1, 0.05])
    rates = [*np.linspace(0.2 / SIZE, 0.2, STEPS + 1)[1:], *[0.1] * STEPS, *[0.05] * STEPS]
    moved = sum(rate * (2 - 0.5**step) for step, rate in enumerate(rates))
    assert model.get_weights()[1].item() == pytest.approx(-moved, rel=1e-5)
    fit(model, epochs=3, callbacks=callbacks)
    assert capsys.readouterr().out.count("rates of epochs 2 to 3: 0.1, 0.05\n") == (RANK == 0)


def test_metrics_count_each_sample_once():
    """The ranks have unequal numbers of samples, and a root mean square is no mean."""

    def samples(ranks, seed):
        rows = [np.random.default_rng([seed, r]).normal(size=(1 + 3 * r, 3)) for r in ranks]
        return np.split(np.concatenate(rows).astype("float32"), [2], axis=1)

    model = line()
    metrics = ["mae", keras.metrics.RootMeanSquaredError()]
    model.compile(distributed(keras.optimizers.SGD(0.0)), "mse", metrics=metrics)
    options = {"callbacks": [hvd.callbacks.MetricAverageCallback()], "verbose": 0}
    history = model.fit(*samples([RANK], 0), validation_data=samples([RANK], 1), **options).history
    for seed, prefix in enumerate(["", "val_"]):
        expected = model.evaluate(*samples(range(SIZE), seed), verbose=0, return_dict=True)
        assert {name: history[prefix + name][0] for name in expected} == pytest.approx(
            expected, rel=1e-5
        )


@each_package
def test_the_collectives_take_plain_values(package):
    mine = [float(RANK)] * SIZE
    mean = package.allreduce(mine, op=package.Average, compression=package.Compression.fp16)
    np.testing.assert_allclose(mean, [(SIZE - 1) / 2] * SIZE, rtol=2e-3)
    assert package.allreduce(2_000_000_000) == 2_000_000_000
    assert package.reducescatter(mine, op=package.Sum).numpy().tolist() == [sum(range(SIZE))]
    assert package.allgather([RANK]).numpy().tolist() == list(range(SIZE))
    assert package.broadcast(RANK, 1) == 1


def with_batch_norm(kind):
    return build(middle=lambda hidden: kind(momentum=0.5)(kind(center=False)(hidden)))


PLAIN_KERAS = """
import json, sys
sys.modules["horovod"] = None  # so that importing it fails
from tensorflow import keras
model = keras.models.load_model(sys.argv[1])
print(json.dumps([int(model.optimizer.iterations.numpy()), model.get_weights()[0].tolist()]))
"""


def test_a_saved_model_resumes_here_and_opens_without_horovod(tmp_path):
    path = str(tmp_path / "model.keras")
    model = with_batch_norm(horovod.tensorflow.SyncBatchNormalization)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01, momentum=0.9)), "mse")
    fit(model)
    model.save(path)
    plain = with_batch_norm(keras.layers.BatchNormalization)
    as_one_process(keras.optimizers.SGD(0.01, momentum=0.9), plain, epochs=2)
    for package in (hvd, horovod.keras):
        resumed = package.load_model(path)
        fit(resumed)
        assert_equal_weights(resumed, plain, tolerance=1e-4)
    if RANK == 0:
        output = subprocess.check_output([sys.executable, "-c", PLAIN_KERAS, path])
        assert json.loads(output) == [STEPS, model.get_weights()[0].tolist()]


@each_package
def test_a_keras_state_reaches_a_new_worker_and_goes_back(package, after_two_epochs):
    model = build(seed=RANK) if RANK else as_one_process(adam())
    model.compile(distributed(None if RANK else model.optimizer), "mse")
    state = package.elastic.KerasState(model, epoch=RANK, batch=0)
    callbacks = [
        package.elastic.UpdateEpochStateCallback(state),
        package.elastic.UpdateBatchStateCallback(state),
        package.elastic.CommitStateCallback(state, 3),
    ]
    state.sync()
    fit(model, callbacks=callbacks)
    fit(model)
    state.restore()
    assert_equal_weights(model, after_two_epochs)
    assert (state.epoch, state.batch, model.optimizer.iterations.numpy()) == (1, 0, 2 * STEPS)


def test_a_tensorflow_state_is_broadcast_at_each_sync():
    model = build()
    state = horovod.tensorflow.elastic.TensorFlowState(model.variables)
    model.set_weights(build(seed=RANK + 1).get_weights())
    state.sync()
    assert_equal_weights(model, build(seed=1), tolerance=0)


def test_an_elastic_run_hides_no_error():
    def train(state):
        raise tf.errors.UnknownError(None, None, "a damaged file")

    state = horovod.tensorflow.elastic.TensorFlowState([tf.Variable(0.0)])
    with pytest.raises(tf.errors.UnknownError, match="a damaged file"):
        horovod.tensorflow.elastic.run(train)(state)
