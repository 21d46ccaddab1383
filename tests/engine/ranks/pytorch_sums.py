"""Seeded random allreduces give through shared memory what they give through Gloo or MPI.

Horovod is started twice, first without shared memory. REACH tells what the second start must get.
"""

import hashlib
import itertools
import os
import random
from dataclasses import dataclass

import horovod.torch as hvd
import pytest
import torch

OPS = [hvd.Sum, hvd.Average, hvd.Min, hvd.Max, hvd.Product]
TYPES = [torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
BOX_BYTES = 2**20
REACH = {"each host": 1, "all ranks": 2}[os.environ["REACH"]]


@dataclass
class Case:
    seed: int
    op: int
    dtype: torch.dtype
    shapes: list
    scales: tuple
    in_place: bool
    in_a_set: bool


def random_shape(rng, dtype):
    if rng.random() < 0.3:  # it ends near the end of a box
        return [rng.randint(1, 2) * BOX_BYTES // dtype.itemsize + rng.randint(-9, 9)]
    return [rng.randint(0, 40) for _ in range(rng.randint(0, 3))]


def random_case(seed, op, dtype):
    rng = random.Random(seed)
    shapes = [random_shape(rng, dtype) for _ in range(rng.choice([1, 4]))]
    scales = rng.choice([(1.0, 1.0), (0.5, 1.0), (1.0, 0.25), (2.0, 0.5)])
    return Case(seed, op, dtype, shapes, scales, rng.random() < 0.5, rng.random() < 0.3)


KINDS = itertools.product(OPS, TYPES, range(3))
CASES = [random_case(seed, op, dtype) for seed, (op, dtype, _) in enumerate(KINDS)]


def start(shared_memory):
    """Returns the process set of all ranks but the first."""
    os.environ["HOROVOD_SHARED_MEMORY"] = str(int(shared_memory))
    hvd.init(process_sets="dynamic")
    reach = hvd.mpi_ops._basics.MPI_LIB_CTYPES.horovod_shared_memory_reach(0)
    assert reach == (REACH if shared_memory else 0)
    return hvd.add_process_set(list(range(1, hvd.size())))


def result_of(case, subset):
    """Of small whole numbers, so that the order of the sum makes no difference."""
    members = subset if case.in_a_set else hvd.global_process_set
    if not members.included():
        return []
    generator = torch.Generator().manual_seed(100 * case.seed + hvd.rank())
    tensors = [torch.randint(-2, 3, shape, generator=generator) for shape in case.shapes]
    tensors = [tensor.to(case.dtype) for tensor in tensors]
    originals = [tensor.clone() for tensor in tensors]
    reduce = hvd.grouped_allreduce_ if case.in_place else hvd.grouped_allreduce
    results = reduce(
        tensors,
        name=f"case{case.seed}",
        op=case.op,
        prescale_factor=case.scales[0],
        postscale_factor=case.scales[1],
        process_set=members,
    )
    assert all(map(torch.equal, tensors, results if case.in_place else originals))
    return results


@pytest.fixture(scope="module", autouse=True)
def the_old_way():
    subset = start(shared_memory=False)
    results = [result_of(case, subset) for case in CASES]
    hvd.shutdown()
    return results, start(shared_memory=True)


def test_every_case_has_the_old_result(the_old_way):
    expected, subset = the_old_way
    for case, old in zip(CASES, expected):
        # Horovod divides float16 before the sum, and Gloo then rounds after each addition.
        is_rounded = case.dtype == torch.float16 and case.op == hvd.Average
        tolerance = 2**-9 * hvd.size() if is_rounded else 0
        new = result_of(case, subset)
        torch.testing.assert_close(new, old, rtol=0, atol=tolerance, msg=str(case))


def noise(rank, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank))


@pytest.mark.parametrize("length", [1001, 700_001])
def test_all_ranks_get_the_same_bits_whatever_travels_along(length):
    mine = noise(hvd.rank(), length)
    alone = hvd.allreduce(mine, op=hvd.Sum)
    in_company = hvd.grouped_allreduce([torch.ones(12_345), mine], op=hvd.Sum)[1]
    assert torch.equal(alone, in_company)
    digests = hvd.allgather_object(hashlib.sha256(alone.numpy()).hexdigest())
    assert len(set(digests)) == 1
    in_rank_order = sum(noise(rank, length) for rank in range(hvd.size()))
    if os.environ["REACH"] == "all ranks":
        assert torch.equal(alone, in_rank_order)
    else:
        torch.testing.assert_close(alone, in_rank_order)


def test_no_bit_of_a_large_integer_is_lost():
    large = 2**58 + 1
    assert hvd.allreduce(torch.tensor(large), op=hvd.Sum).item() == large * hvd.size()


def test_a_rank_that_has_joined_gives_zeros():
    for step in range(hvd.rank() + 1):
        total = hvd.allreduce(torch.ones(300_000), name="step", op=hvd.Sum)
        assert total.unique().tolist() == [hvd.size() - step]
    hvd.join()
