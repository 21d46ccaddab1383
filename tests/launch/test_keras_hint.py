"""`run` names the switch to Keras 2 when a script has died for want of it, and only then."""

import pytest

from hvdbook.launch import keras_hint
from tests.conftest import set_up
from tests.support.jobs import hvdbook, write

OLD_SCRIPT = """
import horovod.tensorflow.keras as hvd
import tensorflow as tf
hvd.init()
tf.keras.Sequential().compile("sgd", "mse", experimental_run_tf_function=False)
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
    assert run.status == 1 and "experimental_run_tf_function" in run.output
    assert run.output.endswith(f"{keras_hint.HINT}\n")
    hvdbook("run", path, "-np", 1, env={keras_hint.SWITCH: 1}).ok()
