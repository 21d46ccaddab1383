"""The default model, accumulation, and the flags that the learning run does not show."""

import dataclasses

import numpy as np
import pytest

from tests.support import photos
from tests.support.jobs import IMAGENET, hvdbook, train, wrapped, write
from tests.support.weights import checkpoint, differing, is_statistic, weights

# GluonCV's ResNet-18 is torchvision's, under nearly the same names.
TO_GLUON = """
import sys, mxnet as mx, numpy as np
arrays, renamed = np.load(sys.argv[1]), {}
for name, array in arrays.items():
    if array.ndim == 1 and not name.startswith("fc"):
        name = name.replace("weight", "gamma").replace("bias", "beta")
    renamed[name] = mx.nd.array(array)
mx.nd.save(sys.argv[2], renamed)
"""
# torchvision draws other crops than MXNet's scripts do.
SAME_CROPS = "script.random_crop = lambda photo, side, rng: photo.resize((side, side))"


def learned_part(arrays):
    return {name: array for name, array in arrays.items() if not is_statistic(name)}


@pytest.mark.full
def test_a_step_of_the_default_resnet_50(script, tmp_path):
    flags = ["--synthetic", "--epochs", 1, "--steps-per-epoch", 1, "--batch-size", 2]
    run = train(script.path, tmp_path, *flags, "--val-batch-size", 8).ok()
    assert (run.metrics[0]["step"], run.metrics[0]["lr"]) == (1, 0.0125)
    arrays = learned_part(weights(script, tmp_path))
    assert sum(array.size for array in arrays.values()) == pytest.approx(25.56e6, rel=2e-3)
    gammas = [
        array.mean()
        for name, array in arrays.items()
        if array.ndim == 1 and name.endswith(("weight", "gamma", "/0"))
    ]
    assert sorted(map(round, gammas)) == [0] * 16 + [1] * 37, "zero at the end of each block"


@pytest.mark.full
@pytest.mark.parametrize("script", IMAGENET.keys() & {"module_imagenet"}, indirect=True)
def test_a_model_with_more_arrays_than_mxnet_can_update_at_once(script, two_steps):
    assert two_steps(
        script, "--model", "densenet121", "--image-size", 224, "--batch-size", 1
    ).metrics


@pytest.mark.ci_only_with("module_imagenet")
def test_two_ranks_match_one_that_accumulates_two_batches(script, two_steps):
    """They see the same crops in the same batches. Only BatchNorm's statistics may differ."""
    no_decay = "--wd", 0  # Keras adds it before the averaging, which rounds differently
    two = two_steps(script, *no_decay)
    one = two_steps(script, *no_decay, "--batches-per-allreduce", 2, ranks=1)
    assert two.metrics[0]["lr"] == one.metrics[0]["lr"] == 2e-4
    assert two.metrics[0]["train_loss"] == pytest.approx(one.metrics[0]["train_loss"], rel=1e-4)
    ours, theirs = (learned_part(weights(script, run.folder)) for run in (two, one))
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.full
@pytest.mark.skipif(len(IMAGENET) < 4, reason="FRAMEWORKS leaves out some APIs")
def test_pytorch_gluon_and_module_train_the_same_resnet_alike(two_steps, tmp_path):
    start = two_steps(torch := IMAGENET["pytorch_imagenet"]).folder
    weights(torch, start)
    program, params = write(tmp_path / "convert.py", TO_GLUON), tmp_path / "resnet18.params"
    hvdbook("exec", "mxnet", "--", "python", program, start / "weights.npz", params).ok()
    flags = ["--steps-per-epoch", 5, "--lr", 0.005, "--warmup-epochs", 1e6, "--wd", 0.1]

    def train_loss(name, weights_file):
        script = IMAGENET[name]
        script = dataclasses.replace(script, path=wrapped(script, tmp_path / name, SAME_CROPS))
        more = ["--weights", weights_file, "--framework", script.framework]
        return two_steps(script, *flags, *more).metrics[0]["train_loss"]

    expected = train_loss("pytorch_imagenet", checkpoint(start))
    for name in ("gluon_imagenet", "module_imagenet"):
        assert train_loss(name, params) == pytest.approx(expected, rel=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("flag", [("--seed", 1), ("--momentum", 0), ("--image-size", 40)])
def test_a_flag_changes_the_weights(script, two_steps, flag):
    ours, theirs = (weights(script, two_steps(script, *more).folder) for more in (flag, ()))
    assert differing(learned_part(ours), learned_part(theirs))


@pytest.mark.full
def test_fp16_allreduce_rounds_the_gradients_or_is_refused(script, two_steps, tmp_path):
    if script.path.stem == "module_imagenet":
        flags = [*photos.small(script), "--synthetic", "--fp16-allreduce"]
        train(script.path, tmp_path, *flags).fails_with("cannot do --fp16-allreduce")
        return
    half, single = two_steps(script, "--fp16-allreduce"), two_steps(script)
    assert differing(weights(script, half.folder), weights(script, single.folder))
    assert half.metrics[0]["val_loss"] == pytest.approx(single.metrics[0]["val_loss"], rel=1e-2)
