"""Every collective, by op, type, process set and joined rank, against one process's arithmetic."""

import functools
import itertools
import math
import random
from fractions import Fraction

import horovod.torch as hvd
import pytest
import torch

from tests.engine.ranks.pytorch_common import EVERYONE, RANK, SIZE, first_and_last, join

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
TYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]
OPS = {"Sum": hvd.Sum, "Average": hvd.Average, "Min": hvd.Min, "Max": hvd.Max}
OPS["Product"] = hvd.Product
FACTORS = [(1.0, 1.0), (-0.5, 4.0)]  # before and after the reduction
COLUMNS = 3


def grouped(collective):
    return lambda tensor, **options: collective([tensor.clone(), tensor], **options)[1]


def waited_for(start):
    return lambda *arguments, **options: hvd.synchronize(start(*arguments, **options))


def in_place(collective):
    """What the call has left in its argument."""
    return lambda tensor, **options: (collective(tensor, **options), tensor)[1]


# The first form of each collective, and its grouped one, have gradients.
FORMS = {
    "allreduce": {
        "plain": hvd.allreduce,
        "grouped": grouped(hvd.grouped_allreduce),
        "async": waited_for(hvd.allreduce_async),
        "in place": in_place(hvd.allreduce_),
        "async in place": in_place(waited_for(hvd.allreduce_async_)),
        "grouped async": grouped(waited_for(hvd.grouped_allreduce_async)),
        "grouped in place": in_place(grouped(hvd.grouped_allreduce_)),
        "grouped async in place": in_place(grouped(waited_for(hvd.grouped_allreduce_async_))),
    },
    "reducescatter": {
        "plain": hvd.reducescatter,
        "grouped": grouped(hvd.grouped_reducescatter),
        "async": waited_for(hvd.reducescatter_async),
        "grouped async": grouped(waited_for(hvd.grouped_reducescatter_async)),
    },
    "allgather": {
        "plain": hvd.allgather,
        "grouped": grouped(hvd.grouped_allgather),
        "async": waited_for(hvd.allgather_async),
        "grouped async": grouped(waited_for(hvd.grouped_allgather_async)),
    },
    "broadcast": {
        "plain": hvd.broadcast,
        "async": waited_for(hvd.broadcast_async),
        "in place": in_place(hvd.broadcast_),
        "async in place": in_place(waited_for(hvd.broadcast_async_)),
    },
    "alltoall": {
        "plain": hvd.alltoall,
        "async": lambda tensor, **options: waited_for(hvd.alltoall_async)(tensor, **options)[0],
    },
}
REDUCTIONS = ["allreduce", "reducescatter"]
ROOT = SIZE - 1


class Ranks:
    """The members of a process set, of which the first may have joined."""

    def __init__(self, is_a_subset, has_a_joined_rank):
        self.process_set = first_and_last() if is_a_subset else hvd.global_process_set
        self.members = [0, SIZE - 1] if is_a_subset else list(EVERYONE)
        self.has_a_joined_rank = has_a_joined_rank
        self.active = self.members[has_a_joined_rank:]


@pytest.fixture(
    params=itertools.product([False, True][: SIZE - 1], [False, True]),
    ids=lambda flags: ["all ranks", "a subset"][flags[0]] + ", one joined" * flags[1],
)
def ranks(request):
    return Ranks(*request.param)


def draw(generator, dtype):
    """Integers come from the whole range and its ends. Floats have ties and zeros."""
    if dtype == torch.bool:
        return generator.random() < 0.5
    if dtype in INTEGERS:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return generator.choice([low, high, high, generator.randint(low, high), 49])
    real, imaginary = (generator.randint(-4, 4) / 2 for _ in range(2))
    return complex(real, imaginary) if dtype.is_complex else real


def rows_of(rank, kind, dtype, ranks):
    count = {"allgather": 2 * rank, "alltoall": 2 * len(ranks.members)}.get(kind, 5)
    generator = random.Random(f"{rank} {kind} {dtype}")
    return [[draw(generator, dtype) for _ in range(COLUMNS)] for _ in range(count)]


def as_tensor(rows, dtype):
    return torch.tensor(rows, dtype=dtype).view(-1, COLUMNS)


def reduce_numbers(numbers, op, factors, dtype, divisor):
    """In Python's own numbers. A joined rank adds nothing, but counts in the divisor."""
    before, after = factors
    if factors != (1, 1):
        numbers = [before * number for number in numbers]
    result = {"Min": min, "Max": max, "Product": math.prod}.get(op, sum)(numbers)
    if dtype == torch.bool:
        return bool(result)
    if dtype not in INTEGERS:
        return after * result / (divisor if op == "Average" else 1)
    if op == "Average":
        return math.trunc(Fraction(result, divisor))
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return (result - low) % (high - low + 1) + low  # as the type itself wraps around


def concatenate(parts):
    return torch.cat(parts) if torch.is_tensor(parts[0]) else list(itertools.chain(*parts))


def share_of(rank, kind, everyones, reduce, ranks):
    """What one process would give this rank, from lists of rows or from tensors."""
    place, size = ranks.members.index(rank), len(ranks.members)
    if kind == "allgather":
        return concatenate(everyones)
    if kind == "broadcast":
        return everyones[ranks.active.index(ROOT)]
    if kind == "alltoall":
        return concatenate([rows[2 * place : 2 * place + 2] for rows in everyones])
    reduced = reduce(everyones)
    if kind == "allreduce":
        return reduced
    mine = torch.arange(len(reduced)).tensor_split(size)[place].tolist()
    return reduced[mine[0] : mine[-1] + 1]


def options_for(kind, op, factors, ranks):
    options = {"process_set": ranks.process_set, "name": kind}
    if kind in REDUCTIONS:
        options |= {"op": OPS[op], "prescale_factor": factors[0], "postscale_factor": factors[1]}
    return options | ({"root_rank": ROOT} if kind == "broadcast" else {})


def refusal_of(kind, op, dtype, ranks):
    if kind == "reducescatter" and op not in ("Sum", "Average"):
        return NotImplementedError, "takes only"
    if kind in REDUCTIONS and dtype == torch.bool and op == "Average":
        return TypeError, "no average"
    if kind in REDUCTIONS and dtype.is_complex and op not in ("Sum", "Average"):
        return TypeError, "take only"
    if kind != "allreduce" and ranks.has_a_joined_rank:
        return hvd.HorovodInternalError, "not supported with Join"
    return None


def rows_of_the_table(kind, types):
    for dtype in types:
        if kind not in REDUCTIONS:
            yield dtype, None, FACTORS[0]
            continue
        scalable = dtype.is_floating_point or dtype.is_complex
        for op, factors in itertools.product(OPS, FACTORS[: 1 + scalable]):
            yield dtype, op, factors


def check_values(kind, ranks):
    forms = itertools.cycle(FORMS[kind].items())
    for dtype, op, factors in rows_of_the_table(kind, TYPES):

        def reduce(everyones, op=op, factors=factors, dtype=dtype):
            size = len(ranks.members)
            return [
                [reduce_numbers(numbers, op, factors, dtype, size) for numbers in zip(*rows)]
                for rows in zip(*everyones)
            ]

        everyones = [rows_of(rank, kind, dtype, ranks) for rank in ranks.active]
        options = options_for(kind, op, factors, ranks)
        for form, collective in itertools.islice(forms, 3):  # so that each meets each op and type
            mine = as_tensor(rows_of(RANK, kind, dtype, ranks), dtype)
            if refusal := refusal_of(kind, op, dtype, ranks):
                with pytest.raises(refusal[0], match=refusal[1]):
                    collective(mine, **options)
                continue
            expected = as_tensor(share_of(RANK, kind, everyones, reduce, ranks), dtype)
            got = collective(mine, **options)
            row = f"{form}, {dtype}, {op}, {factors}: {got.tolist()} for {expected.tolist()}"
            assert got.dtype == dtype, row
            if dtype.is_floating_point or dtype.is_complex:
                tolerance = 16 * torch.finfo(dtype).eps  # as the numbers are up to 8 in size
                torch.testing.assert_close(
                    got, expected, rtol=tolerance / 8, atol=tolerance, msg=row
                )
            else:
                assert got.tolist() == expected.tolist(), row


def on_the_active_ranks(check, kind, ranks):
    if ranks.has_a_joined_rank and RANK in ranks.members:
        # A response that is in the cache does not come past the coordinator's checks.
        mine = as_tensor(rows_of(RANK, kind, TYPES[0], ranks), TYPES[0])
        FORMS[kind]["plain"](mine, **options_for(kind, "Sum", FACTORS[0], ranks))
    if RANK in ranks.active:
        check(kind, ranks)
    if ranks.has_a_joined_rank:
        join()


@pytest.mark.parametrize("kind", FORMS)
def test_values(kind, ranks):
    on_the_active_ranks(check_values, kind, ranks)


def reduce_tensors(everyones, op, factors, divisor):
    reduction = {"Min": torch.amin, "Max": torch.amax, "Product": torch.prod}.get(op, torch.sum)
    result = reduction(factors[0] * torch.stack(everyones), 0) * factors[1]
    return result / divisor if op == "Average" else result


def two_gradients(inputs, outputs, their_ranks):
    """Of the sum of the ranks' losses, and of the sum of penalties on those gradients."""
    loss = sum(((1 + rank) * output).sin().real.sum() for rank, output in zip(their_ranks, outputs))
    firsts = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    penalty = sum((2 + rank) * (first**2).real.sum() for rank, first in zip(their_ranks, firsts))
    return firsts, torch.autograd.grad(penalty, inputs, materialize_grads=True)


def check_gradients(kind, ranks):
    size = len(ranks.members)
    for dtype, op, factors in rows_of_the_table(kind, [torch.float64, torch.complex128]):
        if refusal_of(kind, op, dtype, ranks):
            continue
        reduce = functools.partial(reduce_tensors, op=op, factors=factors, divisor=size)
        inputs = [as_tensor(rows_of(rank, kind, dtype, ranks), dtype) / 4 for rank in ranks.active]
        inputs = [each.requires_grad_() for each in inputs]
        outputs = [share_of(rank, kind, inputs, reduce, ranks) for rank in ranks.active]
        if kind in ("allgather", "broadcast"):  # their gradients are averages, as documented
            outputs = [each / size + each.detach() * (1 - 1 / size) for each in outputs]
        place = ranks.active.index(RANK)
        expected = [each[place] for each in two_gradients(inputs, outputs, ranks.active)]
        for form in sorted({"plain", "grouped"} & FORMS[kind].keys()):
            mine = inputs[place].detach().requires_grad_()
            output = FORMS[kind][form](mine, **options_for(kind, op, factors, ranks))
            got = [each[0] for each in two_gradients([mine], [output], [RANK])]
            torch.testing.assert_close(got, expected, msg=f"{form}, {dtype}, {op}, {factors}")


@pytest.mark.parametrize("kind", FORMS)
def test_first_and_second_gradients(kind, ranks):
    on_the_active_ranks(check_gradients, kind, ranks)
