"""Tensors on a device that Horovod was not built for go through the CPU.

PyTorch's lazy device is such a device, and any machine has it.
"""

import horovod.torch as hvd
import pytest
import torch
import torch._lazy.ts_backend

from tests.engine.ranks.pytorch_common import EVERYONE, RANK, SIZE

torch._lazy.ts_backend.init()
DEVICE = "lazy"


def of_rank(rank):
    return torch.arange(2.0 * SIZE, device="cpu").view(SIZE, 2) + 10 * rank


def test_rank_0_says_once_how_to_build_for_gpus(capsys):
    for _ in range(2):
        hvd.allreduce(of_rank(RANK).to(DEVICE))
    assert capsys.readouterr().err.count("setup pytorch --gpu") == (RANK == 0)


def in_place(tensor):
    hvd.allreduce_(tensor)
    return tensor


@pytest.mark.parametrize(
    "collective",
    [
        hvd.allreduce,
        in_place,
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        lambda tensor: hvd.allreduce(tensor.long()),
        lambda tensor: hvd.broadcast_(tensor, SIZE - 1),
        lambda tensor: hvd.grouped_allreduce([tensor, tensor + 1])[1],
        lambda tensor: hvd.alltoall(tensor, tensor.new_ones(SIZE, dtype=torch.int32))[1],
    ],
)
def test_a_result_is_that_of_the_cpu_and_lies_on_the_device(collective):
    result = collective(of_rank(RANK).to(DEVICE))
    assert result.device.type == DEVICE
    assert torch.equal(result.cpu(), collective(of_rank(RANK)))


def test_a_rank_may_join_with_the_number_of_its_gpu():
    if RANK:
        total = hvd.allreduce(of_rank(RANK).to(DEVICE), op=hvd.Sum, name="while joined")
        assert torch.equal(total.cpu(), sum(map(of_rank, EVERYONE[1:])))
    hvd.join(-1 if hvd.cuda_built() else 0)


def test_an_optimizer_averages_its_gradients():
    weight = torch.nn.Parameter(torch.zeros(3).to(DEVICE))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    for _ in range(2):
        optimizer.zero_grad()
        (weight * RANK).sum().backward()
        optimizer.step()
    assert weight.cpu().tolist() == pytest.approx([1 - SIZE] * 3)
