"""Users hold checkpoints of format 1, so these writers, which use no example, never change."""

import json

import numpy as np
import pytest

from tests.examples.imported.conftest import FRAMEWORK
from tests.support import format1, photos

METRICS = {**format1.METRICS, "val_top5": 1.0}
RUN = {"format": 1, "metrics": METRICS, "classes": ["a", "b"]}
LR, STEP = 1e-12, np.array([0, 2], np.float32)  # the last step of the head's bias, which is zero


def write_pytorch(folder, run):
    import torch
    import torchvision

    model = torchvision.models.resnet18(num_classes=2)
    for weight in model.fc.parameters():
        torch.nn.init.zeros_(weight)
    order = sorted(model.parameters(), key=lambda weight: weight.ndim == 1)
    sums = [*map(torch.zeros_like, order[:-1]), torch.from_numpy(STEP / -LR)]
    state = {index: {"momentum_buffer": array} for index, array in enumerate(sums)}
    saved = {**run, "scaler": {}, "model": model.state_dict(), "optimizer": state}
    torch.save(saved, folder / "checkpoint.pt")


def write_mxnet(folder, run):
    import gluoncv
    import mxnet as mx

    net = gluoncv.model_zoo.resnet18_v1b(classes=2)
    net.fc.weight.init = "zeros"
    net.initialize()
    net(mx.nd.zeros((1, 3, 32, 32)))
    arrays = {name: weight.data() for name, weight in net.collect_params().items()}
    arrays |= {f"{name}:0": array * 0 for name, array in arrays.items() if "running" not in name}
    arrays["resnetv1b_dense0_bias:0"][:] = STEP
    arrays["run"] = mx.nd.array(list(json.dumps(run).encode()), dtype="uint8")
    mx.nd.save(str(folder / "checkpoint.params"), arrays)


def write_tensorflow(folder, run):
    import h5py
    import keras

    net = keras.applications.MobileNetV2((32, 32, 3), weights=None, classes=2)
    net.layers[-1].set_weights([np.zeros((1280, 2)), np.zeros(2)])
    net.compile(keras.optimizers.SGD(momentum=0.9))
    net.optimizer.build(net.trainable_variables)
    net.optimizer.variables[-1].assign(STEP)
    net.save_weights(path := folder / "checkpoint.weights.h5")
    with h5py.File(path, "a") as file:
        file.attrs["run"] = json.dumps(run)


@pytest.fixture
def resume(example, call, tmp_path):
    for number, name in enumerate("abbb"):
        photos.save(tmp_path / f"data/{name}/{number}.png", photos.noise(9, 9, number))
    flags = ["--train-dir", tmp_path / "data", "--val-dir", tmp_path / "data", "--batch-size", 4]
    flags += ["--model", photos.WITHOUT_DROPOUT[FRAMEWORK], "--image-size", 32, "--lr", LR]

    def run(**changes):
        globals()[f"write_{FRAMEWORK}"](tmp_path, RUN | changes)
        call(example.main, *flags, "--output-dir", tmp_path, "--resume", "--epochs", 2)
        return list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))

    return run


def test_it_goes_on_with_its_weights_and_its_momentum(resume):
    first, second = resume()
    assert first == METRICS and (second["epoch"], second["step"]) == (2, 11)
    assert second["train_loss"] == pytest.approx(np.log(2), rel=1e-5)
    assert second["val_loss"] == pytest.approx(np.logaddexp(0, 1.8) - 0.75 * 1.8, rel=1e-5)


def test_a_newer_format_is_refused(resume):
    with pytest.raises(SystemExit, match="its format is 4, and this script reads 1 to 3"):
        resume(format=4)
