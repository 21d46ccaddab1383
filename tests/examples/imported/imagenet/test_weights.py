"""--weights with files that the framework itself wrote, through main() on one rank."""

import argparse
import itertools
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.examples.imported.conftest import FRAMEWORK, LFS_POINTER
from tests.support import photos

KINDS = {
    "pytorch": ["a.safetensors", "a.pth", "parallel.pt"],
    "mxnet": ["gluon.params", "module-0000.params"],
    "tensorflow": ["a.weights.h5", "a.keras", "legacy.h5"],
}[FRAMEWORK]
MODEL = photos.WITHOUT_DROPOUT[FRAMEWORK]
OTHER_MODEL = "mobilenet" if FRAMEWORK == "tensorflow" else "resnet34"
BIAS = np.array([0, 3, 1], np.float32)  # of a head that ignores the photo
LOSS = np.log(np.exp(BIAS).sum()) - (3 + 3 + 1) / 3  # of the photos in some/


def write_pytorch(folder):
    import safetensors.torch
    import torch
    import torchvision

    state = torchvision.models.resnet18(num_classes=3).state_dict()
    state.update({"fc.weight": torch.zeros(3, 512), "fc.bias": torch.from_numpy(BIAS)})
    safetensors.torch.save_file(state, folder / KINDS[0])
    torch.save({k: v for k, v in state.items() if "num_batches" not in k}, folder / KINDS[1])
    torch.save({"state_dict": {f"module.{k}": v for k, v in state.items()}}, folder / KINDS[2])


def write_mxnet(folder):
    import gluoncv
    import mxnet as mx

    net = gluoncv.model_zoo.resnet18_v1b(classes=3)
    net.initialize()
    net.hybridize()
    net(mx.nd.zeros((1, 3, 32, 32)))
    net.fc.weight.data()[:], net.fc.bias.data()[:] = 0, BIAS
    net.save_parameters(str(folder / KINDS[0]))
    net.export(str(folder / "module"))


def write_tensorflow(folder):
    import keras

    net = keras.applications.MobileNetV2((32, 32, 3), weights=None, classes=3)
    net.layers[-1].set_weights([np.zeros((1280, 3)), BIAS])
    net.save_weights(folder / KINDS[0])
    for name in KINDS[1:]:
        net.save(folder / name)


@pytest.fixture(scope="module")
def files(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    globals()[f"write_{FRAMEWORK}"](folder)
    for name in ("all/a/1", "all/b/1", "all/c/1", "some/b/1", "some/b/2", "some/c/1"):
        photos.save(folder / f"{name}.png")
    return folder


@pytest.fixture
def evaluate(example, call, files, tmp_path):
    numbers = itertools.count()

    def run(path, *more):
        flags = ["--model", MODEL, "--image-size", 32, "--val-dir", files / "some", "--workers", 0]
        flags += ["--output-dir", folder := tmp_path / str(next(numbers))]
        call(example.main, "--evaluate", "--weights", files / path, *flags, *more)
        return json.loads((folder / "metrics.jsonl").read_text())

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_scored_with_the_classes_of_the_training_folder(evaluate, files, kind):
    expected = {"val_loss": LOSS, "val_accuracy": 2 / 3, "val_top5": 1, "val_samples": 3}
    assert evaluate(kind, "--train-dir", files / "all") == pytest.approx(expected, rel=1e-5)


def test_a_head_for_other_classes_is_not_scored(evaluate):
    with pytest.raises(SystemExit, match=r"not for 2 classes.*--train-dir"):
        evaluate(KINDS[0])


def test_another_model_is_refused(evaluate, files):
    with pytest.raises(SystemExit, match=rf"{KINDS[0]}: it is not a {OTHER_MODEL}.*--model"):
        evaluate(KINDS[0], "--model", OTHER_MODEL, "--train-dir", files / "all")


def test_an_unknown_model_gets_the_zoos_names(evaluate):
    with pytest.raises(SystemExit, match=r"no --model resnet51.*resnet50"):
        evaluate(KINDS[0], "--model", "resnet51")


def test_a_size_that_the_model_cannot_take_is_named(evaluate):
    model = "inception_v3" if FRAMEWORK == "pytorch" else "inceptionv3"
    with pytest.raises(SystemExit, match=f"Cannot run --model {model} at --image-size 32: ."):
        evaluate(KINDS[0], "--model", model)


@pytest.mark.parametrize("fault", ["missing", "cut off", "code"])
def test_an_unfit_file_is_named_and_runs_no_code(evaluate, files, tmp_path, fault):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / KINDS[1]
    if fault != "missing":
        cut = (files / KINDS[1]).read_bytes()[:100_000]
        path.write_bytes(cut if fault == "cut off" else pickle.dumps(Payload(), protocol=2))
    with pytest.raises(SystemExit, match=f"Cannot use {path}: "):
        evaluate(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("content", "fault"), [(b"", "empty"), (LFS_POINTER, "only a Git LFS")])
def test_a_placeholder_is_named_as_one(evaluate, tmp_path, kind, content, fault):
    (tmp_path / kind).write_bytes(content)
    with pytest.raises(SystemExit, match=f"Cannot use {tmp_path / kind}: it is {fault}"):
        evaluate(tmp_path / kind)


if FRAMEWORK == "pytorch":
    import torch
    import torchvision

    def behind(prefix, state):
        return {prefix + name: tensor for name, tensor in state.items()}

    FLAGS = argparse.Namespace(lr=0.1, data=Path("photos"))
    AS_PEOPLE_SAVE = {
        "compiled": lambda state: behind("_orig_mod.", state),
        "compiled and parallel": lambda state: {"model": behind("module._orig_mod.", state)},
        "lightning": lambda state: {
            "state_dict": behind("model.", state) | {"criterion.weight": torch.ones(3)}
        },
        "tutorial": lambda state: {"model_state_dict": state, "loss": np.float32(0.5), "epoch": 3},
        "with flags": lambda state: {"model": state, "args": FLAGS, "torch": torch.__version__},
        "with a name": lambda state: {"model": "resnet18", "state_dict": state, "format": "pt"},
    }

    @pytest.mark.parametrize("way", AS_PEOPLE_SAVE)
    def test_a_state_dict_is_found_however_it_is_wrapped(evaluate, files, tmp_path, way):
        torch.save(AS_PEOPLE_SAVE[way](torch.load(files / "a.pth")), tmp_path / "saved.pt")
        scores = evaluate(tmp_path / "saved.pt", "--train-dir", files / "all")
        assert scores["val_loss"] == pytest.approx(LOSS, rel=1e-5)

    def loss_of(model, example, files, side):
        """Sets BatchNorm's statistics first, or a random network would ignore its input."""
        paths = sorted((files / "some").glob("*/*.png"))
        crops = [example.centre_crop(Image.open(path), side) for path in paths]
        images = torch.stack([*map(torchvision.transforms.functional.to_tensor, crops)])
        images = torchvision.transforms.functional.normalize(
            images, example.MEAN, example.DEVIATION
        )
        batch = torch.cat([images, torch.randn(13, 3, side, side)])
        torch.optim.swa_utils.update_bn([batch], model)
        loss = torch.nn.functional.cross_entropy(model.eval()(images), torch.tensor([1, 1, 2]))
        return pytest.approx(loss.item(), rel=1e-4)

    @pytest.mark.parametrize(("name", "side"), [("googlenet", 32), ("inception_v3", 75)])
    def test_published_weights_get_their_input_scaling_and_lose_their_extra_heads(
        example, evaluate, files, tmp_path, name, side
    ):
        options = {"num_classes": 3, "init_weights": False, "transform_input": True}
        with_heads = torchvision.models.get_model(name, **options)
        model = torchvision.models.get_model(name, **options, aux_logits=False)
        expected = loss_of(model, example, files, side)
        torch.save(with_heads.state_dict() | model.state_dict(), tmp_path / "saved.pt")
        flags = ["--model", name, "--image-size", side, "--train-dir", files / "all"]
        assert evaluate(tmp_path / "saved.pt", *flags)["val_loss"] == expected

    @pytest.mark.parametrize("record", [{}, {"transform_input": True}])
    def test_a_checkpoint_keeps_the_scaling_that_it_was_trained_with(
        example, evaluate, files, tmp_path, record
    ):
        model = torchvision.models.googlenet(num_classes=3, init_weights=False, **record)
        expected = loss_of(model, example, files, 32)
        run = {"format": 1, "metrics": {}, "classes": ["a", "b", "c"], **record}
        torch.save(run | {"model": model.state_dict()}, tmp_path / "checkpoint.pt")
        assert evaluate(tmp_path / "checkpoint.pt", "--model", "googlenet")["val_loss"] == expected

    def test_a_densenet_loads_with_its_published_names(example, evaluate, files, tmp_path):
        model = torchvision.models.densenet121(num_classes=3)
        expected = loss_of(model, example, files, 32)
        state = {
            re.sub(r"(denselayer\d+\.[a-z]+)(\d)", r"\1.\2", name): tensor
            for name, tensor in model.state_dict().items()
        }
        assert "features.denseblock1.denselayer1.norm.1.weight" in state
        torch.save(state, tmp_path / "saved.pth", _use_new_zipfile_serialization=False)
        flags = ["--model", "densenet121", "--train-dir", files / "all"]
        assert evaluate(tmp_path / "saved.pth", *flags)["val_loss"] == expected

    @pytest.mark.parametrize("is_zip", [True, False])
    def test_a_whole_pickled_model_is_refused_with_the_way_out(evaluate, tmp_path, is_zip):
        path = tmp_path / "saved.pt"
        torch.save(torch.nn.Linear(1, 1), path, _use_new_zipfile_serialization=is_zip)
        with pytest.raises(SystemExit, match=r"could run code\. Save model\.state_dict\(\) alone"):
            evaluate(tmp_path / "saved.pt")


if FRAMEWORK == "tensorflow":
    import keras

    from hvd_utils.images.datasets import DEVIATION, MEAN
    from hvd_utils.keras.files import save_checkpoint

    def test_a_published_efficientnet_gets_the_input_that_keras_gives_it(
        example, flags, tmp_path, monkeypatch
    ):
        """Keras builds its extra layer only for its own download, which this file stands in for."""
        published = keras.applications.EfficientNetB0(weights=None)
        published.layers[2].set_weights([np.array(MEAN), np.array(DEVIATION), np.array(0)])
        path = tmp_path / "efficientnetb0.h5"
        published.save(path)
        monkeypatch.setattr("keras.src.utils.file_utils.get_file", lambda *_, **__: str(path))
        downloaded = keras.applications.EfficientNetB0(weights="imagenet")

        def stem_of(model):
            images = np.random.default_rng(0).uniform(0, 255, (1, 224, 224, 3))
            return keras.Model(model.input, model.get_layer("stem_conv").output)(images).numpy()

        for _ in ("the published file", "a checkpoint that is made from it"):
            model = example.build_model("efficientnetb0", 1000, 224)
            example.load_weights(model, 1000, flags("--weights", path))
            example.refresh_input_scaling(model)
            assert stem_of(model) == pytest.approx(stem_of(downloaded), abs=1e-5)
            path = tmp_path / "checkpoint.weights.h5"
            save_checkpoint(model, {"format": 3}, {}, path)
