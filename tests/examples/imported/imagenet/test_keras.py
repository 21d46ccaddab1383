"""What only keras_imagenet has."""

from argparse import Namespace

import numpy as np

from tests.examples.imported.conftest import FRAMEWORK

__test__ = FRAMEWORK == "tensorflow"


def test_the_batches_need_no_tuning_thread_for_which_the_end_of_fit_would_wait(example):
    images = [(np.zeros((8, 8, 3), "uint8"), 0)]
    loader = example.ThreadedLoader(images, [[0]] * 9, workers=0)
    dataset = example.as_dataset(
        loader, Namespace(batch_size=1, batches_per_allreduce=1, image_size=8)
    )
    assert dataset.options().autotune.enabled is False
    assert len(list(dataset)) == 9
