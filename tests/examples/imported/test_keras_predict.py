"""keras_predict.py gives the probabilities of the model that was trained."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hvd_utils import mnist
from hvd_utils.images.crops import centre_crop
from tests.examples.imported.conftest import FRAMEWORK, start
from tests.support import photos
from tests.support.jobs import ROOT, SAMPLE

__test__ = FRAMEWORK == "tensorflow"
PREDICT = ROOT / "examples/predict/keras_predict.py"
WITHOUT_HOROVOD = """
import runpy, sys
sys.modules["horovod"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def train(monkeypatch, tmp_path):
    """Trains one epoch of a model with these layers, and returns the model."""

    def trained(script, layers, *flags, preprocess=None):
        model = script.keras.Sequential(layers)
        if preprocess:
            model.preprocess = preprocess
        monkeypatch.setattr(script, "build_model", lambda *_: model)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        words = [script.__file__, "--no-cuda", "--epochs", 1, "--output-dir", tmp_path, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        script.main()
        return model

    return trained


@pytest.fixture
def predict(monkeypatch, capsys):
    def printed(checkpoint, image):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [str(PREDICT), str(checkpoint), str(image)])
        runpy.run_path(str(PREDICT), run_name="__main__")
        return capsys.readouterr().out

    return printed


def assert_prints(output, logits, classes):
    probabilities = np.exp(logits) / np.exp(logits).sum()
    best = np.argsort(-probabilities)[:5]
    shown, names = zip(*map(str.split, output.splitlines()))
    assert list(names) == [classes[label] for label in best]
    assert list(map(float, shown)) == pytest.approx(probabilities[best], abs=1e-4)
    assert 0.01 < probabilities[best[1]] < probabilities[best[0]]


def test_an_edited_mnist_model_predicts_without_horovod(train, tmp_path):
    script = start("keras_mnist")
    layers = script.keras.layers
    stack = [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]  # without an Input layer
    model = train(script, stack, "--batch-size", 1000)
    digit = mnist.read_split(SAMPLE, "t10k", 10).images[0]
    Image.fromarray(digit.astype(np.uint8)).save(tmp_path / "digit.png")

    words = [PREDICT, tmp_path / "checkpoint-best.weights.h5", tmp_path / "digit.png"]
    command = [sys.executable, "-c", WITHOUT_HOROVOD, *words]
    output = subprocess.check_output(command, cwd=PREDICT.parent, text=True, timeout=120)

    (logits,) = model(script.load_mnist(SAMPLE).validation.images[:1]).numpy()
    assert_prints(output, logits, "0123456789")


@pytest.mark.parametrize("family", ["resnet50", "densenet121"])  # blue first, and red first
def test_an_image_is_prepared_as_in_validation(train, predict, tmp_path, family):
    script = start("keras_imagenet")
    for number, name in enumerate("abcabc"):
        photos.save(tmp_path / f"data/{name}/{number}.png", photos.noise(9, 12, number))
    layers = script.keras.layers
    scaling = layers.Rescaling(1 / 64 if family == "resnet50" else 1)
    stack = [script.keras.Input((8, 8, 3)), scaling, layers.Flatten(), layers.Dense(3)]
    flags = ["--train-dir", tmp_path / "data", "--val-dir", tmp_path / "data", "--image-size", 8]
    flags += ["--batch-size", 6, "--model", family]
    preprocess = script.zoo.family_of(family).preprocess_input
    model = train(script, stack, *flags, preprocess=preprocess)

    path = tmp_path / "data/a/0.png"
    pixels = np.array(centre_crop(Image.open(path), 8), np.float32)
    (logits,) = model(preprocess(pixels[None])).numpy()
    assert_prints(predict(tmp_path / "checkpoint.weights.h5", path), logits, "abc")


def test_code_in_a_checkpoint_is_refused(train, predict, tmp_path):
    script = start("keras_mnist")
    layers = script.keras.layers
    stack = [layers.Flatten(), layers.Lambda(lambda pixels: pixels / 2), layers.Dense(10)]
    train(script, stack, "--batch-size", 3000)
    with pytest.raises(SystemExit, match="its model needs code that is not part of Keras"):
        predict(tmp_path / "checkpoint.weights.h5", "unread.png")


def test_an_older_checkpoint_is_refused(predict):
    stored = ROOT / "tests/examples/imported/stored/keras_mnist/format-2/checkpoint.weights.h5"
    with pytest.raises(SystemExit, match="it does not record its"):
        predict(stored, "unread.png")
