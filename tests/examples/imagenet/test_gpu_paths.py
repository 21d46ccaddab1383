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
