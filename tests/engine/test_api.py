"""Documented use of Horovod gives the value of one process.

The cases are in ranks/. Each launch runs pytest on some of those files, in every rank.
"""

import json

import pytest

from tests.conftest import set_up
from tests.support.jobs import ROOT, hvdbook, write
from tests.support.ranks import assert_cases_pass

REDUCER = ["pytorch_wrap", "pytorch_gradients", "pytorch_edits"]
COLLECTIVES = ["pytorch_table", "pytorch_collectives"]
PYTORCH = [*REDUCER, *COLLECTIVES, "pytorch_batch_norm", "pytorch_elastic"]
MXNET = ["mxnet_cases", "mxnet_collectives", "mxnet_state"]
KERAS = ["keras_optimizers", "keras_state"]
KERAS_2 = {"TF_USE_LEGACY_KERAS": 1}
# PyTorch's gradients travel in one of three ways, by the hosts and by the model's size.
AS_ACROSS_HOSTS = {"HOROVOD_SHARED_MEMORY": 0}
AS_IF_LARGE = {"EVERY_MODEL_IS_LARGE": 1}
WITH_A_TIMELINE = {"HOROVOD_TIMELINE": "DYNAMIC"}
core, more, cluster = pytest.mark.core, pytest.mark.more, pytest.mark.cluster
LAUNCHES = [
    pytest.param("pytorch", PYTORCH, 3, "gloo", WITH_A_TIMELINE, id="pytorch", marks=core),
    pytest.param(
        "pytorch", REDUCER + COLLECTIVES, 3, "gloo", AS_ACROSS_HOSTS, id="pytorch-gloo", marks=more
    ),
    pytest.param(
        "pytorch",
        [*REDUCER, "pytorch_compiled"],
        2,
        "gloo",
        AS_IF_LARGE,
        id="pytorch-large",
        marks=more,
    ),
    pytest.param("pytorch", PYTORCH, 2, "mpi", {}, id="pytorch-mpi", marks=cluster),
    pytest.param("mxnet", MXNET, 3, "gloo", WITH_A_TIMELINE, id="mxnet", marks=core),
    pytest.param("mxnet", MXNET, 2, "gloo", {}, id="mxnet-2", marks=pytest.mark.full),
    pytest.param(
        "tensorflow", [*KERAS, "tensorflow_collectives"], 2, "gloo", {}, id="keras-3", marks=core
    ),
    pytest.param("tensorflow", KERAS, 2, "gloo", KERAS_2, id="keras-2", marks=more),
]


@pytest.mark.parametrize(("name", "files", "ranks", "launcher", "variables"), LAUNCHES)
def test_every_case_passes_on_every_rank(name, files, ranks, launcher, variables):
    assert_cases_pass(set_up(name), files, ranks, [f"--{launcher}"], variables)


@pytest.mark.parametrize(
    "variables",
    [pytest.param({}, marks=more), pytest.param(KERAS_2, marks=pytest.mark.full)],
    ids=["keras-3", "keras-2"],
)
def test_a_keras_worker_arrives_and_outlives_the_first(variables, tmp_path):
    set_up("tensorflow")
    hosts = write(tmp_path / "hosts", "localhost:1\n")
    script = ROOT / "tests/engine/ranks/keras_elastic.py"
    run = hvdbook("run", script, "-np", 1, "--hosts-from", hosts, hosts, env=variables).ok()
    *commits, last = (json.loads(line) for line in run.lines(1) if line.startswith("{"))
    assert len(commits) == 3
    assert all(first == second for first, second in (each["committed"] for each in commits))
    assert last["restored"] == commits[-1]["committed"][0] != commits[0]["committed"][0]
