"""Documented use of Horovod gives the value of one process.

The cases are in ranks/. Each launch runs pytest on some of those files, in every rank.
"""

import json

import pytest

from tests.conftest import set_up
from tests.support.jobs import ROOT, hvdbook, write
from tests.support.ranks import assert_cases_pass

REDUCER = ["pytorch_wrap", "pytorch_gradients", "pytorch_edits", "pytorch_buckets"]
COLLECTIVES = ["pytorch_table", "pytorch_collectives"]
PYTORCH = [*REDUCER, *COLLECTIVES, "pytorch_batch_norm", "pytorch_elastic", "pytorch_other_devices"]
MXNET = ["mxnet_cases", "mxnet_collectives", "mxnet_state"]
KERAS = ["keras_optimizers", "keras_state"]
KERAS_STATE = ["keras_commits", "keras_broadcasts", "keras_batch_norm", "tensorflow_sessions"]
TENSORFLOW = ["tensorflow_collectives"]
KERAS_2 = {"TF_USE_LEGACY_KERAS": 1}
# PyTorch's gradients travel in different ways, by the hosts and by the model's size.
AS_ACROSS_HOSTS = {"HOROVOD_SHARED_MEMORY": 0}
AS_IF_LARGE = {"EVERY_MODEL_IS_LARGE": 1}
WITH_A_TIMELINE = {"HOROVOD_TIMELINE": "DYNAMIC"}
# For each launch: its make target, framework, files, ranks, launcher and variables.
LAUNCHES = {
    "pytorch": ("core", "pytorch", PYTORCH, 3, "gloo", WITH_A_TIMELINE),
    "pytorch-gloo": ("more", "pytorch", REDUCER + COLLECTIVES, 3, "gloo", AS_ACROSS_HOSTS),
    "pytorch-large": ("more", "pytorch", [*REDUCER, "pytorch_compiled"], 2, "gloo", AS_IF_LARGE),
    "pytorch-buckets": ("more", "pytorch", REDUCER, 3, "gloo", AS_ACROSS_HOSTS | AS_IF_LARGE),
    "pytorch-mpi-buckets": ("cluster", "pytorch", REDUCER, 3, "mpi", AS_ACROSS_HOSTS | AS_IF_LARGE),
    "pytorch-mpi": ("cluster", "pytorch", PYTORCH, 2, "mpi", {}),
    "mxnet": ("core", "mxnet", MXNET, 3, "gloo", WITH_A_TIMELINE),
    "mxnet-2": ("full", "mxnet", MXNET, 2, "gloo", {}),
    "keras-3": ("core", "tensorflow", KERAS + KERAS_STATE + TENSORFLOW, 2, "gloo", WITH_A_TIMELINE),
    "keras-2": ("more", "tensorflow", KERAS, 2, "gloo", KERAS_2),
    "keras-2-state": ("full", "tensorflow", KERAS_STATE, 2, "gloo", KERAS_2),
    "tensorflow-3": ("full", "tensorflow", [*TENSORFLOW, "keras_batch_norm"], 3, "gloo", {}),
    "tensorflow-mpi": ("full", "tensorflow", TENSORFLOW, 2, "mpi", {}),
}
EACH_LAUNCH = [
    pytest.param(*launch, id=name, marks=getattr(pytest.mark, target))
    for name, (target, *launch) in LAUNCHES.items()
]


@pytest.mark.parametrize(("name", "files", "ranks", "launcher", "variables"), EACH_LAUNCH)
def test_every_case_passes_on_every_rank(name, files, ranks, launcher, variables):
    assert_cases_pass(set_up(name), files, ranks, [f"--{launcher}"], variables)


@pytest.mark.parametrize(
    "variables",
    [pytest.param({}, marks=pytest.mark.more), pytest.param(KERAS_2, marks=pytest.mark.full)],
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
