"""`run` names the switch to Keras 2 when a script has died for want of it, and only then."""

import pytest

from hvdbook.launch import keras_hint
from tests.conftest import set_up
from tests.support.jobs import hvdbook, write

OLD_SCRIPT = """
import keras
from keras.layers import Dense
from keras.layers.core import Activation
from keras.layers.normalization import BatchNormalization
from keras.layers.recurrent import LSTM
from keras.utils import np_utils
import numpy as np
import tensorflow as tf
import horovod.keras as hvd

hvd.init()
assert Dense is tf.keras.layers.Dense
model = keras.Sequential([Dense(2, input_shape=(3,)), Activation("softmax")])
optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(lr=0.1 * hvd.size()))
model.compile(optimizer, "categorical_crossentropy", experimental_run_tf_function=False)
inputs = np.random.default_rng(hvd.rank()).random((64, 3))
labels = np_utils.to_categorical(inputs[:, 0] > 0.5)
broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
model.fit(inputs, labels, batch_size=8, epochs=2, callbacks=[broadcast], verbose=0)
print(*model.get_weights()[1])
"""


@pytest.mark.parametrize(
    ("output", "is_an_idiom"),
    [
        ("ValueError: Argument(s) not recognized: {'lr': 0.1}", True),
        ("ModuleNotFoundError: No module named 'tensorflow.keras.layers.experimental'", True),
        ("AttributeError: 'Adam' object has no attribute 'lr'", True),
        ("ImportError: `keras.optimizers.legacy` is not supported in Keras 3.", True),
        ("  send(opt.variables(), 0)\n    ^^^\nTypeError: 'list' object is not callable", True),
        ("  rows()\nTypeError: 'list' object is not callable", False),
        ("  model.fit(x)  # under Keras 3\nFileNotFoundError: no file named x", False),
    ],
)
def test_an_idiom_is_told_from_other_errors(output, is_an_idiom):
    assert bool(keras_hint.SIGNS.search(output)) == is_an_idiom


@pytest.mark.more
def test_the_switch_is_named_and_helps(tmp_path):
    set_up("tensorflow")
    path = write(tmp_path / "old.py", OLD_SCRIPT)
    run = hvdbook("run", path, "-np", 1)
    assert run.status == 1 and "No module named 'keras.layers.core'" in run.output
    assert run.output.endswith(f"{keras_hint.HINT}\n")
    run = hvdbook("run", path, env={keras_hint.SWITCH: 1}).ok()
    assert run.lines(0)[-1] == run.lines(1)[-1] != "0.0 0.0"
