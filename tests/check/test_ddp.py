"""A script that uses DistributedDataParallel is judged like any other, and gets DDP's fixes."""

import pytest

from tests.check.running import SCRIPTS, check, edited, place_of

DDP = SCRIPTS / "ddp.py"
BATCH = "32 // dist.get_world_size()"
ACCUMULATION = (
    "(model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()",
    "for part in inputs.split(8):\n"
    "            loss = (model(part) - part.sum(1, keepdim=True)).square().sum()\n"
    "            (loss / len(inputs)).backward()",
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


@pytest.mark.parametrize(
    "edits",
    [[], pytest.param([ACCUMULATION], marks=pytest.mark.full)],
    ids=["one pass", "accumulation"],
)
def test_a_constant_global_batch_needs_no_scaling(pytorch, tmp_path, edits):
    report = check(edited(DDP, tmp_path, *edits), cwd=tmp_path).gives({})
    assert report.names("findings") == report.names("not_checked") == set()
    assert "32 samples" in report.evidence("learning-rate-unscaled")


@pytest.mark.full
def test_a_growing_global_batch_gets_the_note(pytorch, tmp_path):
    report = check(edited(DDP, tmp_path, (BATCH, "16")), cwd=tmp_path).gives({})
    assert report.fix("learning-rate-unscaled").endswith("* dist.get_world_size()")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_a_fix_without_horovod(pytorch, tmp_path, name):
    edit, words = FAULTS[name]
    fix = check(edited(DDP, tmp_path, edit), cwd=tmp_path).gives({name: "error"}).fix(name)
    assert words in fix and "hvd" not in fix


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("dist.get_rank() or dist.barrier()", "waits in barrier at"),
        ("if dist.get_rank(): break", "waits in DDP's all_reduce of the gradients at"),
    ],
    ids=["a barrier on one rank", "an early end"],
)
def test_a_stall_names_its_collective(pytorch, tmp_path, code, words):
    path = edited(DDP, tmp_path, ("# between", code))
    cause = check(path, cwd=tmp_path).gives({"stall": "error"}).cause("stall")
    line = "barrier" if "barrier" in code else "backward"
    assert f"{words} {place_of(path, line)}" in cause


def test_only_a_script_without_a_sampler_is_told_to_add_one(pytorch, tmp_path):
    edits = [("DistributedSampler(dataset)", "None"), ("sampler.set_epoch(epoch)", "pass")]
    report = check(edited(DDP, tmp_path, *edits), cwd=tmp_path)
    assert "\nsampler = DistributedSampler(dataset)\n" in report.fix("same-data")
