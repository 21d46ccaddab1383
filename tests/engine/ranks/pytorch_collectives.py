"""Collectives take any type and layout, and SyncBatchNorm equals BatchNorm on all the data."""

import time
from concurrent.futures import ThreadPoolExecutor

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from tests.engine.ranks.objects import *  # noqa: F403
from tests.engine.ranks.pytorch_common import EVERYONE, RANK, SIZE, batch_of

TYPES = [torch.bfloat16, torch.bool, torch.complex64, torch.complex128, torch.float32, torch.uint16]
LAYOUTS = {
    "plain": lambda tensor: tensor,
    "channels_last": lambda tensor: tensor.to(memory_format=torch.channels_last),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "strided": lambda tensor: torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]],
    "conjugate": lambda tensor: tensor.conj().resolve_conj().conj(),
}


@pytest.fixture
def horovod():
    return hvd


def values_of(rank, dtype):
    numbers = (batch_of(rank, shape=(SIZE, 2, 3, 2)).abs() * 4).round()
    if dtype == torch.bool:
        return numbers > 3
    return (numbers + 1j * numbers.flip(1) if dtype.is_complex else numbers).to(dtype)


def total(tensors):
    return sum(tensor.to(torch.complex128) for tensor in tensors)


def assert_equal(got, expected, dtype):
    assert got.dtype == dtype
    expected = expected != 0 if dtype == torch.bool else expected
    assert torch.equal(got.to(torch.complex128), expected.to(torch.complex128))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_collective(layout, dtype):
    everyones = [values_of(rank, dtype) for rank in EVERYONE]

    def mine():  # rank 0's stays plain, as the ranks' layouts need not agree
        return LAYOUTS[layout if RANK else "plain"](values_of(RANK, dtype))

    summed, gathered = total(everyones), torch.cat(everyones)
    assert_equal(hvd.allreduce(mine(), op=hvd.Sum), summed, dtype)
    assert_equal(hvd.grouped_allreduce([mine(), mine()], op=hvd.Sum)[1], summed, dtype)
    assert_equal(hvd.reducescatter(mine(), op=hvd.Sum), summed[RANK : RANK + 1], dtype)
    assert_equal(hvd.grouped_reducescatter([mine()], op=hvd.Sum)[0], summed[RANK : RANK + 1], dtype)
    assert_equal(hvd.allgather(mine()), gathered, dtype)
    assert_equal(hvd.grouped_allgather([mine(), mine()])[1], gathered, dtype)
    assert_equal(hvd.broadcast(mine(), 1), everyones[1], dtype)
    assert_equal(hvd.alltoall(mine()), gathered[RANK::SIZE], dtype)

    first, second, third = mine(), mine(), mine()
    assert hvd.allreduce_(first, op=hvd.Sum) is first
    hvd.grouped_allreduce_([values_of(RANK, dtype), second], op=hvd.Sum)
    hvd.broadcast_(third, 0)
    for got, expected in [(first, summed), (second, summed), (third, everyones[0])]:
        assert_equal(got, expected, dtype)


@pytest.mark.parametrize(("dtype", "op"), [(torch.bool, hvd.Average), (torch.complex64, hvd.Max)])
def test_a_reduction_with_no_meaning_is_refused(dtype, op):
    with pytest.raises(TypeError, match="op=hvd"):
        hvd.allreduce(torch.ones(1, dtype=dtype), op=op)


def test_a_mean_in_float16_does_not_overflow():
    large = torch.full((SIZE,), 60_000.0)
    for got in (
        hvd.allreduce(large, compression=hvd.Compression.fp16),
        hvd.reducescatter(large.half()),
    ):
        assert got[0].item() == pytest.approx(60_000, rel=2e-3)


def test_an_average_of_integers_is_cut_towards_zero():
    assert hvd.allreduce(torch.tensor([1, -1]) * (2 if RANK else 1)).tolist() == [1, -1]


@pytest.mark.parametrize("collective", [hvd.allreduce, hvd.reducescatter])
def test_a_gradient_flows_back_from_a_sum(collective):
    tensor = torch.ones(SIZE, 2, requires_grad=True)
    collective(tensor, op=hvd.Sum).sum().backward()
    assert tensor.grad.unique().tolist() == [SIZE]


WITH_A_GRADIENT = {
    "allreduce": hvd.allreduce,
    "allgather": hvd.allgather,
    "reducescatter": hvd.reducescatter,
    "alltoall": hvd.alltoall,
    "broadcast": lambda tensor, name: hvd.broadcast(tensor, 0, name),
    "grouped_allreduce": lambda tensor, name: hvd.grouped_allreduce([tensor], name=name)[0],
    "grouped_allgather": lambda tensor, name: hvd.grouped_allgather([tensor], name=name)[0],
    "grouped_reducescatter": lambda tensor, name: hvd.grouped_reducescatter([tensor], name=name)[0],
}


@pytest.mark.parametrize("kind", WITH_A_GRADIENT)
def test_the_gradients_of_named_collectives_find_each_other_in_any_order(kind):
    """Unnamed ones would be paired by their order, and so mixed up."""
    tensors = {name: torch.ones(SIZE, 2, requires_grad=True) for name in (1, 10)}
    results = {
        name: WITH_A_GRADIENT[kind](tensors[name], name=f"{kind}.{name}") for name in tensors
    }
    with ThreadPoolExecutor() as pool:
        passes = []
        for name in sorted(results, reverse=RANK == 0):
            passes.append(pool.submit((name * results[name]).sum().backward))
            time.sleep(0.05)
        for each in passes:
            each.result()
    torch.testing.assert_close(tensors[10].grad, 10 * tensors[1].grad)
    assert RANK or tensors[1].grad.all()


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_with_unequal_batches(options):
    ours, plain = (kind(3, **options).double() for kind in (hvd.SyncBatchNorm, nn.BatchNorm1d))
    for step in range(2):
        # Rank 0 has no sample at first.
        batches = [100 + batch_of(rank, step, (rank + step, 3, 2)) for rank in EVERYONE]
        slopes = [batch_of(rank, 5, batch.shape) for rank, batch in enumerate(batches)]
        mine, whole = batches[RANK].clone().requires_grad_(), torch.cat(batches).requires_grad_()
        output, expected = ours(mine), plain(whole)
        output.backward(slopes[RANK])
        expected.backward(torch.cat(slopes))
        torch.testing.assert_close(hvd.allgather(output.detach()), expected)
        torch.testing.assert_close(hvd.allgather(mine.grad), whole.grad)
    for weight, expected in zip(ours.parameters(), plain.parameters()):
        torch.testing.assert_close(hvd.allreduce(weight.grad, op=hvd.Sum), expected.grad)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    if ours.track_running_stats:
        torch.testing.assert_close(ours.eval()(whole), plain.eval()(whole))
