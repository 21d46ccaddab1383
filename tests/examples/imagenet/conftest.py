import contextlib
import functools
import os

import pytest

from tests.conftest import set_up
from tests.support import photos
from tests.support.jobs import IMAGENET, TIMEOUT, finish, started, train, wait_until
from tests.support.weights import checkpoint

EPOCHS = 10


@pytest.fixture(scope="session", params=IMAGENET)
def script(request):
    set_up(IMAGENET[request.param].framework)
    return IMAGENET[request.param]


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return photos.write_digits(tmp_path_factory.mktemp("digits") / "my photos")


def train_and_keep(script, folder, flags, epochs, ranks=2):
    """An unbroken run. Its `earlier` is a folder with the last checkpoint but one."""
    words = ["--no-cuda", "-np", ranks, "--output-dir", folder / "run", *flags, "--epochs", epochs]
    (earlier := folder / "earlier").mkdir()

    def last_epoch_has_begun():
        with contextlib.suppress(FileNotFoundError):
            return (folder / "run/metrics.jsonl").read_text().count("\n") == epochs - 1

    with started("run", script.path, *words) as process:
        wait_until(lambda: last_epoch_has_begun() or process.poll() is not None, 2 * TIMEOUT)
        if process.poll() is None:
            os.link(path := checkpoint(folder / "run"), earlier / path.name)
        run = finish(process).ok()
    run.folder, run.earlier, run.flags = folder / "run", earlier, [*flags, "--epochs", epochs]
    return run


def rate_to_learn(script):
    """Gluon's MobileNet starts slowly. At the others' rate, it is still far from done."""
    return 0.03 if script.path.stem == "gluon_imagenet" else 0.01


@pytest.fixture(scope="session")
def learned(script, digits, tmp_path_factory):
    flags = [*photos.small(script, digits), "--lr", rate_to_learn(script), "--warmup-epochs", 1]
    flags += ["--lr-mode", "cosine", "--log-interval", 5]
    return train_and_keep(script, tmp_path_factory.mktemp("learned"), flags, EPOCHS)


@pytest.fixture(scope="session")
def two_steps(digits, tmp_path_factory):
    """A run without dropout, made once for each set of further flags."""

    @functools.cache
    def run(script, *more, ranks=2):
        flags = [*photos.small(script, digits), "--model", photos.WITHOUT_DROPOUT[script.framework]]
        flags += ["--epochs", 1, "--steps-per-epoch", 2, "--warmup-epochs", 0, "--lr", 1e-3]
        # One rank would take more threads, which round differently; BatchNorm blows that up.
        folder, env = tmp_path_factory.mktemp("two"), {"OMP_NUM_THREADS": 1}
        result = train(script.path, folder, *flags, *more, ranks=ranks, env=env).ok()
        result.flags = [*flags, *more]
        return result

    return run
