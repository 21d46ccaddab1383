"""The parts of the API that are for TensorFlow 1's graphs and sessions."""

import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras
import numpy as np
import pytest
import tensorflow as tf

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
v1 = tf.compat.v1


@pytest.mark.parametrize("package", [hvd, horovod.keras, horovod.tensorflow.keras])
def test_eager_code_has_no_global_variables(package):
    with pytest.raises(RuntimeError, match=r"use `hvd\.broadcast_variables"):
        package.broadcast_global_variables(0)


def test_global_variables_are_broadcast():
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("weight", initializer=float(RANK))
        session.run(v1.global_variables_initializer())
        session.run(hvd.broadcast_global_variables(1))
        assert session.run(weight) == 1


@pytest.mark.parametrize("passes", [1, 2])
def test_the_hook_and_the_optimizer_train_as_one_process(passes):
    with tf.Graph().as_default():
        weight = v1.get_variable("weight", initializer=float(RANK))
        optimizer = hvd.DistributedOptimizer(
            v1.train.GradientDescentOptimizer(0.1), backward_passes_per_step=passes
        )
        assert isinstance(optimizer._agg_helper, hvd.LocalGradientAggregationHelper) == (passes > 1)
        step = optimizer.minimize(tf.square(weight - RANK) / 2)
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            for _ in range(passes):
                session.run(step)
            assert session.run(weight) == pytest.approx(0.1 * passes * (SIZE - 1) / 2)


def test_a_local_variable_keeps_its_share_of_its_own_gradient():
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("weight", initializer=[0.0, 0.0])
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1))
        optimizer.register_local_var(weight)
        ((gradient, _),) = optimizer.compute_gradients(tf.reduce_sum(weight) * RANK)
        session.run(weight.initializer)
        np.testing.assert_allclose(session.run(gradient), [RANK / SIZE] * 2, rtol=1e-6)


@pytest.mark.parametrize("source", ["a plain tape", "Horovod's tape", "the optimizer"])
def test_the_optimizer_sums_gradients_once(source):
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), op=hvd.Sum)
    with tf.GradientTape() as tape:
        loss = weight * (RANK + 1)
    if source == "Horovod's tape":
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    if source == "the optimizer":
        ((gradient, _),) = optimizer.compute_gradients(lambda: weight * (RANK + 1), [weight])
    else:
        gradient = tape.gradient(loss, weight)
    optimizer.apply_gradients([(tf.identity(gradient), weight)])
    assert weight.numpy() == -sum(range(SIZE + 1))


def test_an_optimizer_with_adasum_is_refused():
    with pytest.raises(NotImplementedError, match=r"cannot be wrapped with op=hvd\.Adasum"):
        hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1), op=hvd.Adasum)
    with pytest.raises(ValueError, match="only supports Average and Sum"):
        horovod.keras.DistributedOptimizer(tf.keras.optimizers.SGD(), op=horovod.keras.Adasum)


def test_a_state_is_sent_and_goes_back_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("weight", initializer=float(RANK))
        session.run(weight.initializer)
        state = hvd.elastic.TensorFlowState(session=session, epoch=RANK)
        state.sync()
        session.run(weight.assign(9))
        state.epoch = 9
        state.restore()
        assert (session.run(weight), state.epoch) == (0, 0)


def test_the_helpers_that_horovod_exports():
    variable = tf.Variable(1.0)
    assert hvd.refs_to_vars(hvd.vars_to_refs([[variable]]))[0][0] is variable
    assert hvd.handle_average_backwards_compatibility(None, None) == hvd.Average
    assert [hvd.check_num_rank_power_of_2(size) for size in (2, 3)] == [True, False]
