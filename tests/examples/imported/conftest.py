"""These tests run inside a framework's environment, and call its scripts' functions."""

import importlib.util
import os
import sys

import pytest

from hvdbook.content import catalog
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.jobs import ALL_SCRIPTS

(FRAMEWORK,) = [name for name, r in FRAMEWORKS.items() if importlib.util.find_spec(r.module)]
HERE = [name for name, script in ALL_SCRIPTS.items() if script.framework == FRAMEWORK]
SUFFIXES = {"pytorch": ".pt", "tensorflow": ".weights.h5", "mxnet": ".params"}
CHECKPOINT = f"checkpoint{SUFFIXES[FRAMEWORK]}"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def load(name):
    spec = importlib.util.spec_from_file_location(name, catalog.find_example(name).path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def start(name):
    """A script as a module, in a real job of one rank."""
    os.environ.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")  # start no MPI
    module = load(name)
    module.hvd.init()
    if FRAMEWORK == "tensorflow":  # as main() will set them; later, TensorFlow allows no change
        module.tf.config.threading.set_intra_op_parallelism_threads(1)
        module.tf.config.threading.set_inter_op_parallelism_threads(1)
    return module


@pytest.fixture(scope="session", params=HERE)
def example(request):
    return start(request.param)


@pytest.fixture
def call(example, monkeypatch):
    """Calls a function of the script with these words on its command line."""

    def with_words(function, *words):
        monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, words)])
        try:
            return function()
        finally:
            if FRAMEWORK == "mxnet":  # as at a script's end: the next main() uses the same names
                example.mx.nd.waitall()

    return with_words
