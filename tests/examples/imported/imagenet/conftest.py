import pytest

from tests.examples.imported.conftest import FRAMEWORK, start
from tests.support.jobs import ALL_IMAGENET

HERE = [name for name, script in ALL_IMAGENET.items() if script.framework == FRAMEWORK]


@pytest.fixture(scope="session", params=HERE)
def example(request):
    return start(request.param)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def flags(example, call):
    """The script's parsed flags, from these words."""
    return lambda *words: call(example.parse_args, "--train-dir=a", "--val-dir=b", *words)


@pytest.fixture
def images_in(example, flags):
    """The training set of a folder, or of a RecordIO file."""

    def listed(source, *words):
        args = flags("--train-dir", source, "--val-dir", source, *words)
        return example.load_data(args).training

    return listed
