"""The cases of Horovod's API, with NCCL between two ranks that share the GPU."""

import os
import sys

import pytest

from tests.gpu.one_card import FIRST_CARD
from tests.support import jobs, ranks

FILES = ["table", "collectives", "batch_norm", "gradients", "edits", "wrap", "elastic"]
OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


@pytest.mark.parametrize("file", FILES)
def test_every_case_passes_on_both_ranks(file):
    path = f"{sys.prefix}/bin:{os.environ['PATH']}"
    env = ranks.VARIABLES | FIRST_CARD | OVER_LOOPBACK | {"CASES_ON_A_GPU": 1, "PATH": path}
    command = ranks.command_for([f"pytorch_{file}"], 2, ["--gloo"])
    ranks.assert_all_passed(jobs.hvdbook(*command, command=["env"], env=env, timeout=300), 2)
