"""What the scripts do for a GPU's sake, as far as a CPU can show it."""

import pytest

from tests.examples.imagenet.test_mixed_precision import among
from tests.support import photos
from tests.support.jobs import train, wrapped

DOCKERS_ROOM_ON_RANK_1 = """
import os, shutil, types
if os.environ["HOROVOD_RANK"] == "1":
    shutil.disk_usage = lambda path: types.SimpleNamespace(free=64 * 2**20)
"""


@among("pytorch")
def test_too_little_shared_memory_on_one_host_is_named_by_all(script, digits, tmp_path):
    program = wrapped(script, tmp_path, DOCKERS_ROOM_ON_RANK_1)
    flags = [*photos.small(script, digits), "--image-size", 224, "--batch-size", 32]
    run = train(program, tmp_path / "run", *flags, "--workers", 4, "--framework", "pytorch")
    run.fails_with("[0]<stderr>:The workers need", "[1]<stderr>:The workers need", "--shm-size")


ONE_CONVOLUTION = """
from torch import nn
def build_model(name, classes):
    layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, classes))
script.build_model = build_model
"""


@pytest.mark.full
@among("pytorch")
def test_a_compiled_model_trains_alike_and_resumes_without_compiling(script, digits, tmp_path):
    program = wrapped(script, tmp_path, ONE_CONVOLUTION)
    flags = [*photos.small(script, digits), "--framework", "pytorch", "--lr-mode", "constant"]
    plain = train(program, tmp_path / "plain", *flags, "--epochs", 2).ok()
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "kernels"}
    train(program, tmp_path / "run", *flags, "--epochs", 1, "--compile", env=env).ok()
    assert list(tmp_path.glob("kernels/**/*.so"))
    resumed = train(program, tmp_path / "run", *flags, "--epochs", 2, "--resume").ok()
    ours, theirs = ([line["val_loss"] for line in run.metrics] for run in (resumed, plain))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.full
@among("keras")
def test_xla_trains_alike(script, two_steps, tmp_path):
    # XLA rounds differently, and an untrained MobileNet blows that up to 0.5% of its gradient.
    plain = two_steps(script, "--model", "resnet50")
    program = wrapped(script, tmp_path, "script.uses_xla = lambda model: True")
    flags = [*plain.flags, "--framework", "tensorflow"]
    env = {"OMP_NUM_THREADS": 1, "TF_CPP_MIN_LOG_LEVEL": 0}
    run = train(program, tmp_path / "run", *flags, env=env).ok()
    assert "Compiled cluster using XLA" in run.output
    assert run.lines(0)[-1] == "All ranks ended with the same weights."
    compiled, expected = run.metrics[-1], plain.metrics[-1]
    assert compiled["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-5)
    # One ReLU whose input rounds to the other side of zero moves this by 3e-5.
    assert compiled["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
