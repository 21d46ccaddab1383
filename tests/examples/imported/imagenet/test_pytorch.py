"""What only pytorch_imagenet has, and pytorch_predict with both training scripts."""

import json
import os
import runpy
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
from PIL import Image

from tests.examples.imported.conftest import load, start
from tests.support import idx
from tests.support.jobs import ROOT, SAMPLE
from tests.support.photos import noise, save

torch = pytest.importorskip("torch")
PREDICT = ROOT / "examples/predict/pytorch_predict.py"


@pytest.fixture
def predict(call, capsys):
    """The printed probability of each class, from the likeliest one down."""

    def run(checkpoint, image):
        capsys.readouterr()
        call(runpy.run_path(str(PREDICT))["main"], checkpoint, image)
        return parse(capsys.readouterr().out)

    return run


def parse(output):
    return {name: float(share) for share, name in map(str.split, output.splitlines())}


def last_metrics(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def test_top_1_and_top_5_by_hand(example, monkeypatch):
    monkeypatch.setattr(example, "forward", lambda model, images, precision: images)
    args = Namespace(precision=torch.float32)
    logits = torch.log(torch.arange(7, 0, -1) / 28).repeat(7, 1)
    batches = list(zip(logits.split(5), torch.arange(7).split(5)))
    loss = np.mean(-np.log(np.arange(1, 8) / 28))
    expected = {"val_loss": loss, "val_accuracy": 1 / 7, "val_top5": 5 / 7, "val_samples": 7}
    assert example.evaluate(torch.nn.Linear(1, 1), batches, args) == pytest.approx(expected)

    ties = example.evaluate(torch.nn.Linear(1, 1), [(0 * logits, torch.arange(7))], args)
    assert (ties["val_accuracy"], ties["val_top5"]) == (1 / 7, 5 / 7), "no better than chance"


def test_the_fast_crop_is_torchvisions(example):
    for seed in range(20):
        image, crops = noise(40 + 9 * seed, 90), []
        for kind in (example.RandomResizedCrop, example.transforms.RandomResizedCrop):
            torch.manual_seed(seed)
            crops.append(np.asarray(kind((32, 48))(image), int))
        assert np.abs(crops[0] - crops[1]).max() <= 2


def test_a_model_gets_normalised_images_with_their_channels_last_in_memory(example):
    images = torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8)
    inputs = example.forward(torch.nn.Identity(), images, torch.float32)
    normalise = example.transforms.Normalize(example.MEAN, example.DEVIATION)
    torch.testing.assert_close(inputs, normalise(images.permute(0, 3, 1, 2) / 255))
    assert inputs.is_contiguous(memory_format=torch.channels_last)


def test_the_workers_live_on_between_epochs(example, flags):
    class Pids:
        def __getitem__(self, key):
            return os.getpid()

    options = example.loader_options(flags("--workers", 1))
    loader = example.DataLoader(Pids(), batch_sampler=[[0]], **options)
    assert len({os.getpid(), *(int(pid) for _ in range(2) for pid in loader)}) == 2


def test_a_resume_and_a_prediction_keep_the_input_scaling(
    example, call, predict, tmp_path, monkeypatch
):
    for number, name in enumerate("aabb"):
        save(tmp_path / f"train/{name}/{number}.png", noise(9, 9, number))
    image = save(tmp_path / "val/b/1.png", noise(50, 40).point(lambda value: value // 3))
    flags = ["--train-dir", tmp_path / "train", "--val-dir", tmp_path / "val", "--workers", 0]
    flags += ["--model", "googlenet", "--image-size", 32, "--batch-size", 4, "--lr", 1e-5]
    flags += ["--output-dir", tmp_path, "--resume"]

    def without_scaling(*words, real=example.build_model):
        model = real(*words)
        model.transform_input = False
        for layer in model.modules():
            layer.momentum = 1.0  # or the model would ignore its input after so few steps
        return model

    with monkeypatch.context() as patch:
        patch.setattr(example, "build_model", without_scaling)
        call(example.main, *flags, "--epochs", 1)
    call(example.main, *flags, "--epochs", 2)
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert saved["about"]["transform_input"] is False
    share = np.exp(-last_metrics(tmp_path)["val_loss"])
    expected = pytest.approx({"a": 1 - share, "b": share}, abs=6e-5)
    assert predict(tmp_path / "checkpoint.pt", image) == expected

    saved["about"]["transform_input"] = True
    torch.save(saved, tmp_path / "scaled.pt")
    assert predict(tmp_path / "scaled.pt", image) != expected


def test_the_prediction_for_a_digit_is_the_trained_models_own(call, predict, tmp_path):
    mnist = start("pytorch_mnist")
    call(mnist.main, "--no-cuda", "--epochs", 1, "--output-dir", tmp_path)
    saved = torch.load(best := tmp_path / "checkpoint-best.pt")
    model = mnist.build_model()
    model.load_state_dict(saved["model"])
    inputs = mnist.load_mnist(SAMPLE).validation.images[:1]
    shares, digits = model(torch.from_numpy(inputs)).softmax(1)[0].topk(5)
    expected = {str(digit): share for digit, share in zip(digits.tolist(), shares.tolist())}

    _, _, val_images, _ = idx.sample().values()
    image = save(tmp_path / "digit.png", Image.fromarray(val_images[0]))
    command = [sys.executable, "-X", "importtime", PREDICT, best, image]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert list(parse(result.stdout)) == list(expected)
    assert parse(result.stdout) == pytest.approx(expected, abs=6e-5)
    assert "torchvision" in result.stderr and "horovod" not in result.stderr

    torch.save(saved | {"layers": ["GELU", *saved["layers"]]}, tmp_path / "edited.pt")
    with pytest.raises(SystemExit, match="another model, made of GELU, Conv2d"):
        predict(tmp_path / "edited.pt", image)

    saved["model"]["8.weight"] = torch.zeros(256, 512)
    torch.save(saved, tmp_path / "edited.pt")
    with pytest.raises(SystemExit, match=r"8\.weight does not fit.*paste yours into build_model"):
        predict(tmp_path / "edited.pt", image)


def test_the_predict_script_has_the_layers_of_pytorch_mnist():
    ours = runpy.run_path(str(PREDICT))["build_model"]({"model": "mnist_cnn"})
    assert repr(ours) == repr(load("pytorch_mnist").build_model())
