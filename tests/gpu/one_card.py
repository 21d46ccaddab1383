"""What the tests of `make test-gpu` share. They run inside the environment that it has built."""

import os
import sys

import pytest
import torch

from tests.support import jobs

if not torch.cuda.is_available():
    pytest.exit("PyTorch finds no GPU, and these tests need one.", returncode=1)

FIRST_CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def hvdbook(command, name, *flags, ranks=1):
    return jobs.hvdbook(
        command, name, "--use-env", sys.prefix, "-np", ranks, *flags, env=FIRST_CARD
    )


def train(name, folder, *flags, ranks=1):
    run = hvdbook("run", name, "--output-dir", folder, *flags, ranks=ranks)
    run.folder = folder
    return run
