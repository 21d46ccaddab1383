"""Commit, restore and sync of the elastic states, against a run that was never broken."""

import types

import horovod.keras
import horovod.tensorflow
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf
from horovod.common.exceptions import HostsUpdatedInterrupt

from tests.engine.ranks.keras_common import (
    KERAS_2,
    RANK,
    SIZE,
    TwoOptimizers,
    assert_equal_weights,
    each_package,
    keras,
    line,
)


def optimizers_in(module):
    classes = [getattr(module, name) for name in dir(module) if name[0].isupper()]
    classes = [each for each in classes if issubclass(each, module.Optimizer)]
    return [each for each in classes if "Optimizer" not in each.__name__]


OPTIMIZERS = {kind.__name__: kind for kind in optimizers_in(keras.optimizers)}
OPTIMIZERS["with an average"] = lambda rate: keras.optimizers.SGD(
    rate, momentum=0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2
)
OPTIMIZERS["loss scaling"] = lambda rate: keras.mixed_precision.LossScaleOptimizer(
    keras.optimizers.Adam(rate), initial_scale=4, dynamic_growth_steps=2
)
if KERAS_2:
    OPTIMIZERS |= {
        f"legacy {kind.__name__}": kind for kind in optimizers_in(keras.optimizers.legacy)
    }
else:
    OPTIMIZERS["MultiOptimizer"] = lambda rate: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(
            keras.optimizers.Nadam(rate), {".*bias": keras.optimizers.Ftrl(rate)}
        )
    )


def take_steps(model, optimizer, steps):
    """The ranks' gradients have the mean that one process has, which passes rank (SIZE - 1) / 2."""
    rank = RANK if hasattr(optimizer, "register_local_var") else (SIZE - 1) / 2
    for step in steps:
        gradients = [tf.fill(each.shape, 1.0 + step + rank) for each in model.trainable_weights]
        optimizer.apply_gradients(zip(gradients, model.trainable_weights))


def loss_scale_of(optimizer):
    scale = getattr(optimizer, "loss_scale" if KERAS_2 else "dynamic_scale", 1)
    return float(tf.convert_to_tensor(scale))


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_goes_back_and_reaches_a_new_worker(make):
    expected, plain = line(), make(0.1)
    take_steps(expected, plain, range(3))

    model, optimizer = line(), hvd.DistributedOptimizer(make(0.1))
    state = hvd.elastic.KerasState(model, optimizer)
    take_steps(model, optimizer, [7, 8])
    state.restore()  # to before the first step, when the optimizer had no variables
    take_steps(model, optimizer, [0])
    state.commit()
    take_steps(model, optimizer, [9])
    state.restore()
    take_steps(model, optimizer, [1])
    if RANK:
        model, optimizer = line(RANK), hvd.DistributedOptimizer(make(0.5))
        state = hvd.elastic.KerasState(model, optimizer)
    state.sync()
    take_steps(model, optimizer, [9])
    state.restore()  # the sync counts as a commit
    take_steps(model, optimizer, [2])
    assert_equal_weights(model, expected)
    assert loss_scale_of(optimizer) == loss_scale_of(plain)


ROWS = np.ones((1, 2), "float32")


def fit(model, steps=1, **options):
    dataset = tf.data.Dataset.from_tensors((ROWS, ROWS[:, :1])).repeat()
    return model.fit(dataset, steps_per_epoch=steps, verbose=0, **options)


def compiled(model, optimizer):
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("name", sorted({"Nadam", "ScheduleFreeAdamW"} & OPTIMIZERS.keys()))
def test_a_rollback_to_before_the_first_step_of_fit(name):
    kind = OPTIMIZERS[name]
    model, expected = (
        compiled(line(), hvd.DistributedOptimizer(kind(0.1))),
        compiled(line(), kind(0.1)),
    )
    state = horovod.tensorflow.elastic.TensorFlowKerasState(model)
    fit(model, 2)
    model.optimizer.learning_rate = 0.5
    state.restore()
    for each in (model, expected):
        fit(each, 2)
    assert_equal_weights(model, expected)


def test_a_commit_between_two_passes_keeps_their_sum():
    def accumulating():
        return hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=2)

    model, expected, optimizer = line(), line(), accumulating()
    take_steps(expected, accumulating(), range(4))
    state = hvd.elastic.KerasState(model, optimizer)
    take_steps(model, optimizer, [9])
    state.restore()
    take_steps(model, optimizer, [0])
    state.commit()
    take_steps(model, optimizer, [9, 9, 9])
    state.restore()
    state.sync()
    take_steps(model, optimizer, [1, 2, 3])
    assert_equal_weights(model, expected)


def test_the_optimizers_of_a_custom_step_are_part_of_the_state():
    expected, model = TwoOptimizers(), TwoOptimizers(seed=RANK)
    fit(expected, 2)
    if RANK == 0:
        fit(model)
    state = hvd.elastic.KerasState(model)
    state.sync()
    fit(model)
    state.restore()
    fit(model)
    assert_equal_weights(model, expected)


def test_keyword_values_change_in_place():
    step, weight = tf.Variable(RANK), line(RANK).weights[0]
    settings = types.SimpleNamespace(rate=tf.Variable(float(RANK)), seen=[RANK])
    other, optimizer = line(RANK), keras.optimizers.Adam(0.1)
    take_steps(other, optimizer, [] if RANK else [0])
    live = {"step": step, "weights": [weight], "other": other, "optimizer": optimizer}
    state = horovod.tensorflow.elastic.TensorFlowState([], settings=settings, **live)
    rate = settings.rate
    state.sync()
    for variable in (step, weight, rate):
        variable.assign_add(tf.ones_like(variable))
    settings.seen.append(9)
    take_steps(other, optimizer, [9])
    state.restore()

    assert all(getattr(state, name) is value for name, value in live.items())
    assert state.weights[0] is weight and settings.rate is rate
    assert (int(step), float(rate), settings.seen) == (0, 0, [0])
    np.testing.assert_array_equal(weight.numpy(), line().get_weights()[0])
    take_steps(other, optimizer, [1])
    expected = line()
    take_steps(expected, keras.optimizers.Adam(0.1), [0, 1])
    assert_equal_weights(other, expected)


def test_what_layers_have_adapted_is_part_of_the_state():
    scale, lookup = keras.layers.Normalization(), keras.layers.IntegerLookup()

    def adapt(number):
        scale.adapt(np.array([[number - 1.0], [number + 1.0]], "float32"))
        lookup.adapt([number])

    adapt(5 + RANK)
    state = horovod.tensorflow.elastic.TensorFlowState([], layers=[scale, lookup])
    state.sync()
    adapt(9)
    state.restore()
    assert (float(scale(tf.constant([[7.0]]))[0, 0]), int(lookup(tf.constant(5)))) == (2, 1)


class Interrupt(keras.callbacks.Callback):
    """As when the workers change at the commit before it."""

    def __init__(self, *iterations):
        super().__init__()
        self.iterations = list(iterations)
        self.epochs = 0

    def on_batch_end(self, batch, logs=None):
        if self.iterations and self.model.optimizer.iterations.numpy() == self.iterations[0]:
            del self.iterations[0]
            raise HostsUpdatedInterrupt(False)

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1


@pytest.mark.parametrize(("package", "commit_first"), [(hvd, True), (horovod.keras, False)])
def test_a_fit_that_is_interrupted_takes_each_step_once(package, commit_first):
    """Twice in one epoch, after the last batch of an epoch, and at the end of the last."""

    def schedule():
        return hvd.callbacks.LearningRateScheduleCallback(0.1, lambda at: 0.5**at, staircase=False)

    model = compiled(line(), hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    state = package.elastic.KerasState(model, batch=0, epoch=0)
    assert isinstance(state, package.elastic.TensorFlowKerasState)
    callbacks = [
        package.elastic.UpdateBatchStateCallback(state),
        package.elastic.UpdateEpochStateCallback(state),
    ]
    callbacks.insert(0 if commit_first else 2, package.elastic.CommitStateCallback(state))
    interrupt = Interrupt(1, 3, 4, 6, 12)
    while state.epoch < 3:
        try:
            fit(
                model,
                4,
                initial_epoch=state.epoch,
                epochs=3,
                callbacks=[*callbacks, schedule(), interrupt],
            )
        except HostsUpdatedInterrupt:
            state.restore()
    assert (model.optimizer.iterations.numpy(), interrupt.epochs, state.batch) == (12, 3, 0)
    expected = compiled(line(), keras.optimizers.SGD(0.1))
    fit(expected, 4, epochs=3, callbacks=[schedule()])
    assert_equal_weights(model, expected)


def test_a_resumed_epoch_gets_its_rate_and_only_its_last_steps():
    model = compiled(line(), hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    state = hvd.elastic.KerasState(model, batch=6, epoch=2)
    callbacks = [
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.callbacks.LearningRateScheduleCallback(0.01, lambda epoch: 1 + epoch),
    ]
    history = fit(model, 10, epochs=2, callbacks=callbacks).history
    assert (model.optimizer.iterations.numpy(), state.epoch) == (14, 4)
    assert history["lr"] == pytest.approx([0.01, 0.02])


@each_package
def test_an_elastic_run_starts_with_the_state_of_rank_0(package):
    state = package.elastic.KerasState(line(RANK), epoch=RANK)
    assert package.elastic.run(lambda state: state.epoch)(state) == 0
    assert_equal_weights(state.model, line())
