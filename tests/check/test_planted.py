"""Faults planted in the minimal scripts of all four APIs."""

import pytest

from tests.check.faults import EDITS, FINDINGS
from tests.check.running import KERAS_2, check, edited_minimal, place_of
from tests.support import stock
from tests.support.jobs import ROOT, SCRIPTS

EQUALITY = "differs-from-one-process"
ALL_HOLD = {name for name, _ in FINDINGS.values()} | {"learning-rate-unscaled", EQUALITY}
LAST_LAYER = {
    "pytorch": "2 tensor(s) (2.weight, 2.bias)",
    "keras": "1 tensor(s) (sequential/dense_1/kernel)",
    "gluon": "1 tensor(s) (dense1_weight)",
    "module": "1 tensor(s) (fullyconnected1_weight)",
}
STEP = {
    "pytorch": "optimizer.step()",
    "keras": "model.fit(",
    "gluon": "trainer.step(",
    "module": "model.fit(",
}
keras_only = pytest.mark.parametrize("script", SCRIPTS.keys() & {"keras_mnist"}, indirect=True)


def api_of(script):
    return script.path.stem.partition("_")[0]


def plant(script, folder, *faults):
    """In the minimal script of a paired script's API."""
    edits = [edit for fault in faults for edit in EDITS[api_of(script)][fault]]
    return edited_minimal(f"{api_of(script)}_minimal", folder, *edits)


def check_for(path, *faults, env=None):
    report = check(path, "--no-cuda", "--epochs", 2, cwd=path.parent, env=env)
    return report.gives(dict(FINDINGS[fault] for fault in faults))


def test_with_no_fault_all_is_checked_and_holds(script, tmp_path):
    report = check_for(plant(script, tmp_path))
    not_checked = {EQUALITY} if api_of(script) == "module" else set()
    assert report.names("checked") == ALL_HOLD - not_checked
    assert report.names("not_checked") == not_checked
    assert report.names("findings") == ({"cookbook-only"} if api_of(script) == "keras" else set())
    assert report.content["library"].startswith("the Cookbook's Horovod 0.28")


def test_one_run_finds_several_faults_and_none_of_their_echoes(script, tmp_path):
    faults = ["one layer reset", "fixed order", "all save", "lonely collective"]
    path = plant(script, tmp_path, *faults)
    report = check_for(path, *faults)
    assert LAST_LAYER[api_of(script)] in report.cause("no-broadcast")
    assert place_of(path, STEP[api_of(script)]) in report.cause("no-broadcast")
    assert place_of(path, "model.out") in report.cause("shared-file")
    assert f"lonely at {place_of(path, 'lonely')}" in report.cause("stall")
    assert "Rank 1, after 18" in report.cause("stall")
    assert not list(tmp_path.glob("model.out*"))


@pytest.mark.parametrize(
    "faults", [("no averaging", "no sharding"), ("schedule on rank 0", "one shard")], ids=", ".join
)
@pytest.mark.ci_only_with("pytorch_mnist")
def test_and_so_do_these(script, faults, tmp_path):
    check_for(plant(script, tmp_path, *faults), *faults)


@pytest.mark.full
@pytest.mark.parametrize("fault", FINDINGS)
def test_each_fault_alone_gives_its_finding_alone(script, fault, tmp_path):
    check_for(plant(script, tmp_path, fault), fault)


@keras_only
@pytest.mark.full
@pytest.mark.parametrize("fault", FINDINGS)
def test_under_keras_2_too(script, fault, tmp_path):
    check_for(plant(script, tmp_path, fault), fault, env=KERAS_2)


@pytest.mark.full
@pytest.mark.parametrize(
    "faults",
    [(), ("no averaging",), ("one layer reset", "fixed order", "all save", "lonely collective")],
    ids=", ".join,
)
def test_on_a_stock_horovod_too(script, faults, tmp_path):
    horovod = stock.lay_out(script.framework, tmp_path)
    variables = {"PYTHONPATH": f"{ROOT}:{horovod}", **KERAS_2}
    check_for(plant(script, tmp_path, *faults), *faults, env=variables)
