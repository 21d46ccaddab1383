"""A script that uses DistributedDataParallel is judged like any other, and gets DDP's fixes."""

import pytest

from tests.check.running import SCRIPTS, check, edited

pytestmark = pytest.mark.more

DDP = SCRIPTS / "ddp.py"
BATCH = "32 // dist.get_world_size()"
ACCUMULATION = (
    "(model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()",
    "for part in inputs.split(8):\n"
    "            (model(part) - part.sum(1, keepdim=True)).square().mean().backward()",
)
IDLING = "import time\n    while dist.get_rank():\n        time.sleep(0.5)"
FAULTS = {
    "not-averaged": (("(model(inputs)", "(model.module(inputs)"), "not model.module(inputs)"),
    "no-broadcast": (("# before", "model.module.reset_parameters()"), "before you wrap it"),
    "same-data": (("Sampler(dataset)", "Sampler(dataset, rank=0)"), "the global rank"),
    "shared-file": (("# between", "torch.save(model.state_dict(), 'last.pt')"), "get_rank() == 0"),
    "stall": (("# between", IDLING), "dist.ReduceOp.MIN"),
    "learning-rate-differs": (("lr=0.01", "lr=0.01 * (1 + dist.get_rank())"), "dist.all_reduce("),
}


@pytest.mark.parametrize("edits", [[], [ACCUMULATION]], ids=["one pass", "accumulation"])
def test_a_constant_global_batch_needs_no_scaling(pytorch, tmp_path, edits):
    report = check(edited(DDP, tmp_path, *edits), cwd=tmp_path).gives({})
    assert report.names("findings") == report.names("not_checked") == set()
    evidence = {entry["name"]: entry["evidence"] for entry in report.content["checked"]}
    assert "32 samples" in evidence["learning-rate-unscaled"]


def test_a_growing_global_batch_gets_the_note(pytorch, tmp_path):
    report = check(edited(DDP, tmp_path, (BATCH, "16")), cwd=tmp_path).gives({})
    assert report.fix("learning-rate-unscaled").endswith("* dist.get_world_size()")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_a_fix_without_horovod(pytorch, tmp_path, name):
    edit, words = FAULTS[name]
    fix = check(edited(DDP, tmp_path, edit), cwd=tmp_path).gives({name: "error"}).fix(name)
    assert words in fix and "hvd" not in fix


def test_only_a_script_without_a_sampler_is_told_to_add_one(pytorch, tmp_path):
    edits = [("DistributedSampler(dataset)", "None"), ("sampler.set_epoch(epoch)", "pass")]
    report = check(edited(DDP, tmp_path, *edits), cwd=tmp_path)
    assert "\nsampler = DistributedSampler(dataset)\n" in report.fix("same-data")
