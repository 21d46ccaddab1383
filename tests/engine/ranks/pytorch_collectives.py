"""Collectives take any layout, and refuse what has no meaning. See also pytorch_table.py."""

import time
from concurrent.futures import ThreadPoolExecutor

import horovod.torch as hvd
import pytest
import torch

from tests.engine.ranks.basics import *  # noqa: F403
from tests.engine.ranks.objects import *  # noqa: F403
from tests.engine.ranks.pytorch_common import EVERYONE, ON_A_GPU, RANK, SIZE, batch_of, join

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


@pytest.mark.parametrize("length", [2, 2**21])
def test_a_sum_in_float16_that_equals_the_bits_of_one_of_its_terms(length):
    """The bits of 1.0 are 15360."""
    terms = torch.tensor([[1, 15360], [15360, 1], [0, 0]], dtype=torch.float16)
    total = hvd.allreduce(terms[min(RANK, 2)].repeat(length // 2), op=hvd.Sum)
    assert (total == 15360).all()


def test_a_mean_in_float16_does_not_overflow():
    large = torch.full((SIZE,), 60_000.0)
    for got in (
        hvd.allreduce(large, compression=hvd.Compression.fp16),
        hvd.reducescatter(large.half()),
    ):
        assert got[0].item() == pytest.approx(60_000, rel=2e-3)


def test_a_mean_in_float16_does_not_overflow_in_a_group_of_several_types():
    large = torch.tensor([60_000.0])
    half, _, whole = hvd.grouped_allreduce([large.half(), large, large.int()])
    assert (half.item(), whole.item()) == (60_000, 60_000)


@pytest.mark.parametrize("collective", [hvd.allgather, hvd.reducescatter, hvd.alltoall])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int32], ids=str)
def test_a_scalar_has_no_rows_to_share(dtype, collective):
    with pytest.raises(ValueError, match="scalar"):
        collective(torch.ones((), dtype=dtype))


def test_alltoall_with_splits_leaves_rows_behind_that_get_no_gradient():
    rows = (10.0 * RANK + torch.arange(SIZE**2)).requires_grad_()
    splits = list(EVERYONE)  # rank r gets r rows from each rank
    received, counts = hvd.alltoall(rows, splits)
    first = sum(splits[:RANK])
    assert counts.tolist() == [RANK] * SIZE
    assert received.tolist() == [10 * rank + first + n for rank in EVERYONE for n in range(RANK)]
    (received * RANK).sum().backward()
    sent_to = [rank for rank in EVERYONE for _ in range(rank)]
    assert rows.grad.tolist() == sent_to + [0] * (SIZE**2 - len(sent_to))


def test_sparse_tensors_are_summed_or_averaged_and_nothing_else():
    everyones = [torch.eye(SIZE)[rank:].sum(0) * (1 + rank) for rank in EVERYONE]
    mine = everyones[RANK].to_sparse()
    for op, divisor in [(hvd.Sum, 1), (hvd.Average, SIZE)]:
        result = hvd.sparse_allreduce_async(mine, "sparse", op)()
        torch.testing.assert_close(result.to_dense(), sum(everyones) / divisor)
    with pytest.raises(ValueError, match="takes only"):
        hvd.sparse_allreduce_async(mine, "sparse", hvd.Max)


def test_each_output_of_a_group_may_have_its_own_backward_pass():
    inputs = [torch.ones(1, requires_grad=True) for _ in range(2)]
    for output in hvd.grouped_allreduce(inputs, op=hvd.Sum):
        output.backward()
    assert [each.grad.item() for each in inputs] == [SIZE, SIZE]


def test_poll_tells_whether_all_ranks_have_sent():
    if RANK == 0:
        handle = hvd.allreduce_async(torch.ones(1), name="polled", op=hvd.Sum)
        assert not hvd.poll(handle)
    hvd.barrier()
    if RANK:
        handle = hvd.allreduce_async(torch.ones(1), name="polled", op=hvd.Sum)
    while not hvd.poll(handle):
        time.sleep(0.01)
    assert hvd.synchronize(handle) == SIZE


def test_a_joined_rank_passes_barriers_and_join_names_the_last():
    if RANK == 1:
        hvd.barrier()
        time.sleep(0.3)
    assert join() == 1


@pytest.mark.skipif(SIZE != 2 or not hvd.mpi_enabled(), reason="Adasum needs MPI, and two ranks")
def test_adasum_adds_what_is_orthogonal_averages_what_is_equal_and_has_no_gradient():
    assert hvd.allreduce(torch.eye(2)[RANK], op=hvd.Adasum).tolist() == [1, 1]
    result = hvd.allreduce(torch.ones(2, requires_grad=True), op=hvd.Adasum)
    assert result.tolist() == [1, 1]
    with pytest.raises(NotImplementedError, match="no gradient"):
        result.sum().backward()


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


@pytest.mark.skipif(ON_A_GPU, reason="there, one thread runs all backward passes in turn")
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
