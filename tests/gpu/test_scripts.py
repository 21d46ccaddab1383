"""The doctor, NCCL and the paired scripts."""

import json
import math

import pytest
import torch

from hvd_utils.pytorch.prefetch import prefetch
from tests.gpu.one_card import hvdbook, train
from tests.support.equivalence import assert_same_training, exact_flags
from tests.support.jobs import write

COLLECTIVES = """
import horovod.torch as hvd, torch
hvd.init()
assert hvd.nccl_built()
for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64):
    mine = torch.arange(24, device="cuda").to(dtype).view(4, 6).T
    results = [hvd.allreduce(mine, op=hvd.Sum), hvd.allgather(mine), hvd.broadcast(mine, 0)]
    results += hvd.grouped_allreduce([mine, mine], op=hvd.Sum)
    assert all(each.is_cuda and torch.equal(each, mine) for each in results), dtype
print("equal")
"""


def test_the_doctor_finds_nccl_and_a_shared_card():
    alone = json.loads(hvdbook("doctor", "pytorch", "--json").ok().output.splitlines()[-1])
    assert alone["using"]["allreduce"] == "NCCL"
    assert "ERROR shared-gpu" in hvdbook("doctor", "pytorch", ranks=2).output


def test_the_collectives(tmp_path):
    assert hvdbook("run", write(tmp_path / "sums.py", COLLECTIVES)).ok().lines(0) == ["equal"]


def test_mnist_resumes_and_trains_as_on_the_cpu(tmp_path):
    """A GPU multiplies in TensorFloat-32, which has three digits."""
    flags = exact_flags(1)
    on_the_cpu = train("pytorch_mnist", tmp_path / "cpu", *flags, "--epochs", 2, "--no-cuda").ok()
    train("pytorch_mnist", tmp_path / "gpu", *flags, "--epochs", 1).ok()
    resumed = train("pytorch_mnist", tmp_path / "gpu", *flags, "--epochs", 2, "--resume").ok()
    assert "on GPU" in resumed.output and "Resuming" in resumed.output
    assert_same_training(resumed.metrics, on_the_cpu.metrics, rel=1e-2)


def test_two_ranks_on_one_card_are_refused(tmp_path):
    train("pytorch_mnist", tmp_path, ranks=2).fails_with("more ranks than GPUs")


def test_batches_that_are_copied_ahead_arrive_whole_while_the_gpu_is_busy():
    images = [torch.full((2**22,), number).pin_memory() for number in range(20)]
    batches = [{"images": [each], "name": "a text"} for each in images]
    extremes = []
    for batch in prefetch(batches, torch.device("cuda", 0)):
        torch.cuda._sleep(10**7)
        assert batch["images"][0].is_cuda and batch["name"] == "a text"
        extremes.append(torch.stack(batch["images"][0].aminmax()))
    assert torch.stack(extremes).tolist() == [[number, number] for number in range(20)]


@pytest.mark.parametrize("name", ["pytorch_imagenet", "pytorch_ddp_imagenet"])
@pytest.mark.parametrize(
    "flags", [[], ["--use-mixed-precision", "--fp16-allreduce"], ["--compile"]], ids=str
)
def test_resnet_50(tmp_path, name, flags):
    pytest.importorskip("torchvision")
    short = ["--synthetic", "--epochs", 1, "--steps-per-epoch", 10, "--batches-per-allreduce", 2]
    run = train(name, tmp_path, *short, *flags).ok()
    assert "on GPU" in run.output
    assert run.metrics[0]["train_loss"] == pytest.approx(math.log(1000), rel=0.3)
