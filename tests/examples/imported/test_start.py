"""What a script does before it trains."""

import os
import runpy
import sys

import numpy as np
import pytest

from tests.examples.imported.conftest import FRAMEWORK, load
from tests.support import idx
from tests.support.jobs import SAMPLE


def test_the_images_are_standardised_as_the_checkpoint_will_say(example):
    training, validation, about = example.load_mnist(SAMPLE)
    raw, _, raw_validation, _ = idx.sample().values()
    np.testing.assert_allclose(training.images, (raw - raw.mean()) / raw.std(), atol=1e-5)
    as_recorded = (raw_validation / 255 - about["mean"]) / about["deviation"]
    np.testing.assert_allclose(validation.images, as_recorded, atol=1e-5)


if FRAMEWORK == "mxnet":

    def test_mxnet_asks_the_launcher_for_its_share_of_the_cores(example, monkeypatch):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
        monkeypatch.setenv("OMP_NUM_THREADS", "")
        monkeypatch.setenv("HOROVOD_LOCAL_SIZE", "4")
        load(example.__name__)
        assert os.environ["OMP_NUM_THREADS"] == "16"


if FRAMEWORK == "tensorflow":

    def test_an_older_keras_is_refused(example, monkeypatch):
        monkeypatch.setattr(example.keras, "__version__", "2.15.0")
        with pytest.raises(SystemExit, match="needs Keras 3"):
            runpy.run_path(sys.modules["hvd_utils.keras"].__file__)
