"""The optimizer and the tape train as one process does."""

import contextlib

import horovod.keras
import horovod.tensorflow
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.engine.ranks.keras_common import (
    KERAS_2,
    RANK,
    SIZE,
    STEPS,
    as_one_process,
    assert_equal_weights,
    build,
    data,
    fit,
    keras,
    line,
)


def sgd(rate=0.1):
    return keras.optimizers.SGD(rate, momentum=0.5)


def clipping_sgd():
    return keras.optimizers.SGD(0.1, global_clipnorm=0.5)


@pytest.fixture(scope="module")
def expected():
    return as_one_process(sgd())


WRAPS = {
    "plain": lambda model: horovod.keras.DistributedOptimizer(sgd()),
    "twice": lambda model: hvd.DistributedOptimizer(hvd.DistributedOptimizer(sgd())),
    "sum": lambda model: horovod.tensorflow.DistributedOptimizer(sgd(0.1 / SIZE), op=hvd.Sum),
    "groups": lambda model: hvd.DistributedOptimizer(sgd(), groups=2, gradient_predivide_factor=2),
    "lists": lambda model: hvd.DistributedOptimizer(
        sgd(), groups=[model.weights[::2], []], sparse_as_dense=True
    ),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_fit(wrap, expected):
    model = build()
    model.compile(WRAPS[wrap](model), "mse")
    fit(model)
    assert_equal_weights(model, expected)


@pytest.mark.parametrize("how", ["run_eagerly", "jit_compile"])
def test_fit_clips_the_average_eagerly_and_with_xla(how):
    model = build()
    model.compile(
        hvd.DistributedOptimizer(clipping_sgd(), sparse_as_dense=True), "mse", **{how: True}
    )
    fit(model)
    alone = hvd.DistributedOptimizer(
        clipping_sgd(), sparse_as_dense=True
    )  # all ranks have all data
    assert_equal_weights(model, as_one_process(alone))


@pytest.mark.parametrize("averaged", [True, False])
def test_accumulation(averaged):
    optimizer = hvd.DistributedOptimizer(
        sgd(0.1 if averaged else 0.05),
        backward_passes_per_step=2,
        average_aggregated_gradients=averaged,
    )
    model = build()
    model.compile(optimizer, "mse")
    fit(model)
    assert_equal_weights(model, as_one_process(sgd(), passes=2))


def test_the_wrap_keeps_the_optimizers_state():
    model = as_one_process(sgd())
    model.optimizer = hvd.DistributedOptimizer(model.optimizer)
    fit(model)
    assert_equal_weights(model, as_one_process(sgd(), epochs=2))


def test_one_fresh_optimizer_serves_several_models(expected):
    fresh = sgd()
    for model in (build(), build()):
        model.compile(hvd.DistributedOptimizer(fresh), "mse")
        fit(model)
        assert_equal_weights(model, expected)


def descend(model, optimizer, slope):
    gradients = [tf.fill(each.shape, float(slope)) for each in model.trainable_weights]
    optimizer.apply_gradients(zip(gradients, model.trainable_weights))


class Following(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return tf.convert_to_tensor(self.rate)

    def get_config(self):
        return {"rate": float(self.rate)}


@pytest.mark.parametrize("as_a_rate", [lambda rate: lambda: rate.read_value(), Following])
def test_a_learning_rate_may_follow_the_script(as_a_rate):
    def train(wrap, slope):
        rate, model = tf.Variable(0.1), line()
        optimizer = wrap(
            (keras.optimizers.legacy if KERAS_2 else keras.optimizers).SGD(as_a_rate(rate))
        )
        descend(model, optimizer, slope)
        rate.assign(0.5)
        descend(model, optimizer, slope)
        return model

    assert_equal_weights(train(hvd.DistributedOptimizer, RANK), train(unchanged, (SIZE - 1) / 2))


def test_the_wrap_keeps_settings_that_the_config_leaves_out():
    class Custom(keras.optimizers.SGD):
        def __init__(self, betas=(0.9, 0.99), **options):
            super().__init__(**options)
            self.betas = betas

    assert tuple(hvd.DistributedOptimizer(Custom(betas=(0.1, 0.2))).betas) == (0.1, 0.2)


def multi_optimizer(wrap_inner=lambda optimizer: optimizer):
    decaying = keras.optimizers.SGD(0.1, weight_decay=0.5)
    decaying.exclude_from_weight_decay(var_names=["bias"])
    inner = [wrap_inner(decaying), wrap_inner(sgd())]
    by_name = keras.optimizers.OptimizerMap(inner[0], {".*kernel": inner[1]})
    return keras.optimizers.MultiOptimizer(by_name), inner


@pytest.mark.skipif(KERAS_2, reason="Keras 2 has no MultiOptimizer")
@pytest.mark.parametrize("wrapped", ["outer", "inner", "both"])
def test_a_multi_optimizer_keeps_its_inner_optimizers(wrapped):
    def summing(optimizer):
        return hvd.DistributedOptimizer(optimizer, op=hvd.Sum)

    def train(wrap_outer, wrap_inner, slope):
        model, (optimizer, inner) = line(), multi_optimizer(wrap_inner)
        optimizer = wrap_outer(optimizer)
        inner[1].learning_rate = 0.3
        descend(model, optimizer, slope)
        return model

    wraps = [summing if wrapped in (each, "both") else unchanged for each in ("outer", "inner")]
    assert_equal_weights(train(*wraps, RANK + 1), train(unchanged, unchanged, sum(range(SIZE + 1))))


@pytest.mark.skipif(KERAS_2, reason="Keras 2 has no MultiOptimizer")
def test_loss_scaling_is_refused_around_wrapped_inner_optimizers():
    optimizer, _ = multi_optimizer(hvd.DistributedOptimizer)
    with pytest.raises(ValueError, match="around the MultiOptimizer alone"):
        descend(line(), keras.optimizers.LossScaleOptimizer(optimizer), 1)


@contextlib.contextmanager
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize("scaler_first", [True, False])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(scaler_first):
    def scaled(optimizer):
        return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=16)

    with mixed_float16():
        model, expected = build(), build()
        if scaler_first:
            optimizer = hvd.DistributedOptimizer(scaled(sgd()))
        else:
            optimizer = scaled(hvd.DistributedOptimizer(sgd()))
        model.compile(optimizer, "mse")
        expected.compile(scaled(sgd()), "mse")
    rows, targets = data(RANK)
    model.train_on_batch(rows, targets + (np.inf if RANK else 0))
    assert_equal_weights(model, build(), tolerance=0)
    model.train_on_batch(rows, targets)
    expected.train_on_batch(*data())
    assert_equal_weights(model, expected, tolerance=2e-3)


def custom_loop(model, optimizer, wrap_tape, compile_step, edit=lambda gradient: gradient):
    @compile_step
    def step(rows, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(rows) - targets))
        gradients = wrap_tape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(map(edit, gradients), model.trainable_variables))

    for rows, targets in zip(*(np.split(each, STEPS) for each in data(RANK))):
        step(rows, targets)


def unchanged(value):
    return value


@pytest.mark.parametrize("compile_step", [unchanged, tf.function])
@pytest.mark.parametrize("wrapped", ["tape", "optimizer", "both", "both, with an edit"])
def test_a_custom_loop_sums_once(wrapped, compile_step, expected):
    def summing(tape):
        return horovod.tensorflow.DistributedGradientTape(tape, op=hvd.Sum)

    model, optimizer = build(seed=RANK), sgd(0.1 / SIZE)
    horovod.tensorflow.broadcast_variables(model.variables, 0)
    if wrapped != "tape":
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    wrap_tape = unchanged if wrapped == "optimizer" else summing
    edit = tf.identity if "edit" in wrapped else unchanged
    custom_loop(model, optimizer, wrap_tape, compile_step, edit)
    assert_equal_weights(model, expected)


def test_a_custom_loop_under_xla_is_refused():
    with pytest.raises(NotImplementedError, match="Leave jit_compile=True off"):
        custom_loop(
            build(), hvd.DistributedOptimizer(sgd()), unchanged, tf.function(jit_compile=True)
        )


def test_the_tape_takes_any_sources_and_branches_that_ranks_skip():
    table, weight, unused = tf.Variable(tf.ones((3, 1))), tf.Variable([1.0, 1.0]), tf.Variable(1.0)
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_sum(weight if RANK else tf.gather(table, [2]))
    tape = horovod.tensorflow.DistributedGradientTape(tape)
    np.testing.assert_allclose(tape.gradient(loss, weight), [1 - 1 / SIZE] * 2, rtol=1e-6)
    gradients = tape.gradient(loss, {"table": table, "unused": unused})
    np.testing.assert_allclose(tf.convert_to_tensor(gradients["table"]), [[0], [0], [1 / SIZE]])
    assert gradients["unused"] is None


def test_the_partial_tape_leaves_a_local_layer_its_share_of_its_own_gradient():
    shared, local = line(), line()
    with tf.GradientTape() as tape:
        loss = RANK * (shared(tf.ones((1, 2))) + local(tf.ones((1, 2))))
    tape = horovod.tensorflow.PartialDistributedGradientTape(tape, local_layers=local)
    gradients = tape.gradient(loss, [shared.weights[1], local.weights[1]])
    np.testing.assert_allclose(gradients, [[(SIZE - 1) / 2], [RANK / SIZE]], rtol=1e-6)


def test_a_local_layer_stays_local():
    model = build()
    local = model.layers[-1]
    model.compile(horovod.keras.PartialDistributedOptimizer(sgd(), local_layers=local), "mse")
    fit(model)
    everyones = horovod.tensorflow.allgather_object([w.tolist() for w in model.get_weights()])
    assert everyones[0][:-2] == everyones[1][:-2] and everyones[0][-1] != everyones[1][-1]


@pytest.mark.skipif(not KERAS_2, reason="Keras 3 has no legacy optimizers")
def test_a_legacy_optimizer():
    def legacy():
        return keras.optimizers.legacy.SGD(0.1)

    model, looped = build(), build()
    model.compile(hvd.DistributedOptimizer(legacy()), "mse")
    fit(model)
    custom_loop(looped, hvd.DistributedOptimizer(legacy()), unchanged, tf.function)
    for each in (model, looped):
        assert_equal_weights(each, as_one_process(legacy()))
