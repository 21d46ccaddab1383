"""Guards that need real ranks. ../imported has the rest, and the replicas' is a cut-out."""

import json

import pytest

from tests.support.equivalence import train_exactly
from tests.support.jobs import hvdbook, train, write

pytestmark = pytest.mark.core
# Tries the script's own device code on two ranks, with the GPUs that a host might show them.
GPU_CASES = """
import json, os, runpy, sys
sys.path.append(os.path.dirname(sys.argv[1]))
script = runpy.run_path(sys.argv[1])
from hvd_utils import devices, guards
hvd = script["hvd"]
hvd.init()
cards = {  # that the driver shows this rank
    "one a rank": ["a", "b"],
    "none": [],
    "too few": ["a"],
    "each shown its own": ["ab"[hvd.rank()]],
    "the same in another order": ["a", "b"] if hvd.rank() else ["b", "a"],
}
results = {}
for name, shown in cards.items():
    guards.gpu_uuid = shown.__getitem__
    results[name] = devices.choose_gpu(len(shown), hvd.local_rank())
    try:
        guards.check_launch(results[name])
    except SystemExit as stop:
        results[name] = "refused" if "more ranks than GPUs" in str(stop) else str(stop)
print(json.dumps(results))
"""


@pytest.mark.ci_only_with("pytorch_mnist")
def test_ranks_never_share_a_gpu(script, tmp_path):
    probe = write(tmp_path / "probe.py", GPU_CASES)
    run = hvdbook("run", probe, "--framework", script.framework, script.path).ok()
    for rank in (0, 1):
        assert json.loads(run.lines(rank)[-1]) == {
            "one a rank": rank,
            "none": None,
            "too few": "refused",
            "each shown its own": 0,
            "the same in another order": "refused",
        }


@pytest.mark.ci_only_with("module_mnist")
def test_a_checkpoint_is_never_overwritten_by_accident(script, halfway):
    before = {path: path.read_bytes() for path in halfway.iterdir()}
    run = train_exactly(script.path, halfway).fails_with("--resume was not given")
    assert "[0]<stderr>:Cannot use" in run.output and "[1]<stderr>:Cannot use" in run.output
    assert {path: path.read_bytes() for path in halfway.iterdir()} == before


@pytest.mark.parametrize("interval", [pytest.param(1, marks=pytest.mark.full), 1000])
@pytest.mark.ci_only_with("gluon_mnist")
def test_a_loss_that_is_not_finite_ends_the_job_before_it_saves(script, tmp_path, interval):
    flags = ["--lr", 1e38, "--batch-size", 600, "--log-interval", interval]
    run = train(script.path, tmp_path, *flags)
    assert run.status != 0 and "Lower --lr" in run.output, run.output
    assert run.metrics == [] and not list(tmp_path.glob("checkpoint.*"))


@pytest.mark.full
def test_a_global_batch_larger_than_the_data_is_refused(script, tmp_path):
    train(script.path, tmp_path, "--batch-size", 3001).fails_with("6001", "--batch-size")


@pytest.mark.full
def test_missing_data_is_named(script, tmp_path):
    train(script.path, tmp_path, "--data-dir", tmp_path).fails_with(
        "No train-images", str(tmp_path)
    )
