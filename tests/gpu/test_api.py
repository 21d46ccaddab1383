"""The cases of Horovod's API, with NCCL between two ranks that share the GPU."""

import os
import sys

import pytest

from tests.gpu.one_card import FIRST_CARD
from tests.support import jobs, ranks

REDUCER = ["gradients", "edits", "wrap", "buckets"]
FILES = ["table", "collectives", "batch_norm", "elastic", *REDUCER]
OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


def assert_passes(file, **variables):
    path = f"{sys.prefix}/bin:{os.environ['PATH']}"
    env = ranks.VARIABLES | FIRST_CARD | OVER_LOOPBACK | {"CASES_ON_A_GPU": 1, "PATH": path}
    command = ranks.command_for([f"pytorch_{file}"], 2, ["--gloo"])
    run = jobs.hvdbook(*command, command=["env"], env=env | variables, timeout=300)
    ranks.assert_all_passed(run, 2)


@pytest.mark.parametrize("file", FILES)
def test_every_case_passes_on_both_ranks(file):
    assert_passes(file)


@pytest.mark.parametrize("file", REDUCER)
def test_so_it_does_with_buckets_that_start_during_backward(file):
    assert_passes(file, EVERY_MODEL_IS_LARGE=1)


@pytest.mark.parametrize("file", ["table", "batch_norm", "gradients"])
def test_so_it_does_through_the_cpu_as_on_a_build_without_cuda(file):
    assert_passes(file, AS_IF_BUILT_FOR_CPUS=1)
