"""A broadcast reaches the state that is not among a model's weights."""

import horovod.tensorflow
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.engine.ranks.keras_common import RANK, TwoOptimizers, assert_equal_weights, keras, line

ROWS = np.array([[1.0], [7.0]], "float32")


class Shift(keras.layers.Layer):
    """It saves a plain number with its weights."""

    shift = 0.0

    def adapt(self, rows):
        self.shift = float(rows.mean())

    def call(self, rows):
        return rows + self.shift

    def save_own_variables(self, store):
        store["shift"] = self.shift

    def load_own_variables(self, store):
        self.shift = float(store["shift"])


ADAPTABLE = {
    "Normalization": keras.layers.Normalization,
    "Discretization": lambda: keras.layers.Discretization(num_bins=3),
    "IntegerLookup": lambda: keras.layers.IntegerLookup(output_mode="int"),
    "tf_idf": lambda: keras.layers.IntegerLookup(5, output_mode="tf_idf", pad_to_max_tokens=True),
    "the user's": Shift,
}


def adapted(make, rank):
    layer = make()
    dtype = "int64" if isinstance(layer, keras.layers.IntegerLookup) else "float32"
    layer.adapt(np.array([[1], [7], [7]] if rank == 0 else [[20], [30], [40], [50]], dtype))
    rows = keras.Input((1,), dtype=dtype)
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    return keras.Model(rows, dense(keras.layers.Activation("linear", dtype="float32")(layer(rows))))


def fit(model, rows=ROWS, **options):
    return model.fit(rows, np.ones((2, 1)), shuffle=False, verbose=0, **options)


def broadcast():
    return [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]


@pytest.mark.parametrize("make", ADAPTABLE.values(), ids=ADAPTABLE)
def test_the_callback_sends_what_a_layer_has_adapted(make):
    model, expected = adapted(make, RANK), adapted(make, 0)
    rows = ROWS.astype(tf.as_dtype(model.inputs[0].dtype).name)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")
    expected.compile(keras.optimizers.SGD(0.01), "mse")
    model.predict_on_batch(rows)  # which traces the rank's own state into a graph
    fit(model, rows, callbacks=broadcast())
    fit(expected, rows)
    np.testing.assert_allclose(model.predict_on_batch(rows), expected(rows), rtol=1e-5)


def test_a_text_vocabulary_reaches_ranks_that_have_none():
    text = keras.layers.TextVectorization(output_sequence_length=2)
    if RANK == 0:
        text.adapt(["b a", "b"])
    horovod.tensorflow.elastic.TensorFlowState([], text=text).sync()
    assert text(tf.constant(["a b"])).numpy().tolist() == [[3, 2]]


def test_a_one_hot_vocabulary_of_another_size_is_refused_on_all_ranks():
    lookup = keras.layers.IntegerLookup(vocabulary=list(range(2 + RANK)), output_mode="one_hot")
    with pytest.raises(ValueError, match="cannot take the state"):
        horovod.tensorflow.elastic.TensorFlowState([], lookup=lookup).sync()


@pytest.mark.parametrize(
    "compile_it", [lambda function: function, tf.function], ids=["eager", "graph"]
)
def test_broadcast_variables_reaches_a_normalization_that_has_been_traced(compile_it):
    layer = keras.layers.Normalization()
    layer.adapt(ROWS + RANK)
    traced = tf.function(lambda: layer(ROWS))
    traced()

    @compile_it
    def send():
        horovod.tensorflow.broadcast_variables(layer.variables, 0)

    send()
    np.testing.assert_allclose([traced(), layer(ROWS)], [[[-1], [1]]] * 2, rtol=1e-6)


def test_a_mean_that_the_script_assigns_is_kept():
    layer = keras.layers.Normalization()
    layer.adapt(ROWS)
    layer.mean = tf.constant([[1.0]])
    np.testing.assert_allclose(layer(ROWS), [[0], [2]], rtol=1e-6)


def test_the_callback_sends_the_optimizers_of_a_custom_step():
    """Only the root has trained, as after a resume."""
    rows = np.ones((2, 2), "float32")
    model, expected = TwoOptimizers(seed=RANK), TwoOptimizers()
    if RANK == 0:
        fit(model, rows)
    fit(model, rows, epochs=2, callbacks=broadcast())
    fit(expected, rows, epochs=3)
    assert_equal_weights(model, expected)


def test_the_callback_sends_the_learning_rate():
    model = line()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1 + RANK)), "mse")
    fit(model, np.ones((2, 2), "float32"), callbacks=broadcast())
    assert model.optimizer.learning_rate.numpy() == pytest.approx(0.1)
