"""Documented use of Horovod gives the value of one process.

The cases are in ranks/. Each launch runs pytest on some of those files, in every rank.
"""

import json
import re

import pytest

from tests.conftest import set_up
from tests.support.jobs import ROOT, hvdbook, write

PYTORCH = ["pytorch_wrap", "pytorch_gradients", "pytorch_collectives"]
KERAS = ["keras_optimizers", "keras_state"]
KERAS_2 = {"TF_USE_LEGACY_KERAS": 1}
core, more, cluster = pytest.mark.core, pytest.mark.more, pytest.mark.cluster
LAUNCHES = [
    pytest.param("pytorch", PYTORCH, 3, "gloo", {}, id="pytorch", marks=core),
    pytest.param("pytorch", PYTORCH, 2, "mpi", {}, id="pytorch-mpi", marks=cluster),
    pytest.param("mxnet", ["mxnet_cases"], 3, "gloo", {}, id="mxnet", marks=core),
    pytest.param(
        "tensorflow", [*KERAS, "tensorflow_collectives"], 2, "gloo", {}, id="keras-3", marks=core
    ),
    pytest.param("tensorflow", KERAS, 2, "gloo", KERAS_2, id="keras-2", marks=more),
]


@pytest.mark.parametrize(("name", "files", "ranks", "launcher", "variables"), LAUNCHES)
def test_every_case_passes_on_every_rank(name, files, ranks, launcher, variables):
    paths = [ROOT / "tests/engine/ranks" / f"{file}.py" for file in files]
    # Without -x, a rank whose case has failed would go on, and leave the others waiting.
    cases = ["python", "-m", "pytest", "-xq", "--noconftest", "-p", "no:cacheprovider", *paths]
    command = ["horovodrun", "-np", ranks, f"--{launcher}", *cases, "--color=no"]
    env = {"HOROVOD_DYNAMIC_PROCESS_SETS": 1, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    run = hvdbook("exec", set_up(name), "--", *command, env=env | variables, timeout=600).ok()
    for rank in range(ranks):
        assert re.match(r"\d+ passed", run.lines(rank)[-1]), run.output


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
