"""mxnet_predict with all four training scripts, and what only MXNet's Run has."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.examples.imported.conftest import start
from tests.support import idx
from tests.support.jobs import ROOT
from tests.support.photos import noise, save

mx = pytest.importorskip("mxnet")
files = pytest.importorskip("hvd_utils.mxnet.files")
PREDICT = ROOT / "examples/predict/mxnet_predict.py"


@pytest.fixture
def predict(call, capsys):
    """The printed probability of each class, from the likeliest one down."""

    def run(checkpoint, image):
        capsys.readouterr()
        call(runpy.run_path(str(PREDICT))["main"], checkpoint, image)
        return parse(capsys.readouterr().out)

    return run


@pytest.fixture
def mnist(example):
    return start(example.__name__.replace("imagenet", "mnist"))


@pytest.fixture
def train_digits(mnist, call, tmp_path):
    """On a few digits. The one to validate is also digit.png, and its label is returned."""
    arrays = idx.sample(128)
    for name, array in arrays.items():
        (tmp_path / name).write_bytes(idx.encode(array[:1] if "t10k" in name else array))
    _, _, images, labels = arrays.values()
    save(tmp_path / "digit.png", Image.fromarray(images[0]))

    def train(*more):
        flags = ["--data-dir", tmp_path, "--output-dir", tmp_path, "--batch-size", 16]
        call(mnist.main, "--no-cuda", "--epochs", 1, *flags, *more)
        return str(labels[0])

    return train


def parse(output):
    return {name: float(share) for share, name in map(str.split, output.splitlines())}


def validated_share(folder):
    """The probability that the trained model gave to the class of its one validation image."""
    line = (folder / "metrics.jsonl").read_text().splitlines()[-1]
    return pytest.approx(np.exp(-json.loads(line)["val_loss"]), abs=6e-5)


def small_model(name, classes):
    nn = mx.gluon.nn
    model = nn.HybridSequential()
    model.add(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(classes))
    return model


def test_the_prediction_for_an_image_is_an_edited_models_own(
    example, call, predict, tmp_path, monkeypatch
):
    for number, name in enumerate("aabb"):
        save(tmp_path / f"train/{name}/{number}.png", noise(9, 9, number))
    image = save(tmp_path / "val/b/1.png", noise(50, 40))
    monkeypatch.setattr(example, "build_model", small_model)
    flags = ["--train-dir", tmp_path / "train", "--val-dir", tmp_path / "val", "--lr", 1e-5]
    flags += ["--image-size", 16, "--batch-size", 4, "--epochs", 1, "--output-dir", tmp_path]
    call(example.main, *flags)
    shares = predict(tmp_path / "checkpoint.params", image)
    assert 0.01 < shares["b"] < 0.99
    assert shares["b"] == validated_share(tmp_path)


def test_the_prediction_for_a_digit_is_the_trained_models_own(train_digits, tmp_path):
    label = train_digits()
    paths = [tmp_path / "checkpoint-best.params", tmp_path / "digit.png"]
    command = [sys.executable, "-X", "importtime", PREDICT, *paths]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert parse(result.stdout)[label] == validated_share(tmp_path)
    assert "mxnet" in result.stderr and "horovod" not in result.stderr


def test_a_checkpoint_that_cannot_predict_says_why(train_digits, predict, tmp_path):
    train_digits()
    saved = files.read_checkpoint(tmp_path / "checkpoint.params")
    record = {name: saved[name] for name in ("format", "about", "symbol")}
    faults = {
        "does not record its": {"about": {}},
        "was not hybridized": {"symbol": None},
        "could run code": {"symbol": saved["symbol"].replace('"Pooling"', '"Custom"')},
        "takes another input": {"about": saved["about"] | {"image_size": 64}},
    }
    for message, change in faults.items():
        files.write_checkpoint(tmp_path / "other.params", saved["model"], record | change, {})
        with pytest.raises(SystemExit, match=f"Cannot use .*other.params: .*{message}"):
            predict(tmp_path / "other.params", tmp_path / "digit.png")


def test_a_dictionary_in_the_state_comes_back_or_is_refused_at_once(
    mnist, train_digits, tmp_path, monkeypatch
):
    def train_with(extra, *flags, real=mnist.Run):
        def run(args, state, *others, **options):
            return real(args, state | {"extra": extra}, *others, **options)

        monkeypatch.setattr(mnist, "Run", run)
        train_digits("--resume", *flags)

    with pytest.raises(TypeError, match="extra must hold only MXNet's arrays and plain values"):
        train_with({"array": np.zeros(3)})
    assert not (tmp_path / "metrics.jsonl").exists()

    train_with({"a:0": mx.nd.arange(3), "late": mx.nd.ones(2), "scale": np.float32(4)})
    array = mx.nd.zeros(3)
    train_with(extra := {"a:0": array, "scale": 1})
    assert array.asnumpy().tolist() == [0, 1, 2]
    assert (extra["late"].asnumpy().tolist(), extra["scale"]) == ([1, 1], 4)
    with pytest.raises(SystemExit, match="saved with a different extra"):
        train_with({"a:0": mx.nd.zeros(4)})
