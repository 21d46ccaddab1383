"""Every collective of MXNet, and its gradient, against the same sum in one process."""

import itertools
import math
import zlib
from fractions import Fraction
from typing import NamedTuple

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest

from tests.engine.ranks.mxnet_common import (
    EVERYONE,
    RANK,
    SIZE,
    all_but_the_first,
    array,
    assert_close,
)

TOLERANCES = {"float16": 1e-2, "float32": 1e-5, "float64": 1e-12}
DTYPES = [*TOLERANCES, "int8", "uint8", "int32", "int64", "bool"]
OPS = {"Average": hvd.Average, "Sum": hvd.Sum, "Min": hvd.Min, "Max": hvd.Max}
OPS["Product"] = hvd.Product
UNSCALED = (1, 1)
FACTORS = [UNSCALED, (0.5, 1), (1, 0.25), (2, 1.5)]
# Each form of a collective, with its kind.
FORMS = {
    hvd.allreduce: "allreduce",
    hvd.allreduce_: "allreduce",
    hvd.grouped_allreduce: "allreduce",
    hvd.grouped_allreduce_: "allreduce",
    hvd.reducescatter: "reducescatter",
    hvd.grouped_reducescatter: "reducescatter",
    hvd.allgather: "allgather",
    hvd.grouped_allgather: "allgather",
    hvd.broadcast: "broadcast",
    hvd.broadcast_: "broadcast",
    hvd.alltoall: "alltoall",
}
OPS_OF = {"allreduce": list(OPS), "reducescatter": ["Average", "Sum"]}


class Row(NamedTuple):
    form: object
    op: str | None
    factors: tuple
    dtype: str
    process_set: hvd.ProcessSet

    @property
    def kind(self):
        return FORMS[self.form]

    @property
    def is_grouped(self):
        return self.form.__name__.startswith("grouped")

    @property
    def is_in_place(self):
        return self.form.__name__.endswith("_")

    @property
    def members(self):
        return self.process_set.ranks

    @property
    def place(self):
        return self.members.index(RANK)

    def __str__(self):
        return f"{self.form.__name__} {self.op} {self.factors} {self.dtype} {self.members}"


def rows(form, dtypes):
    """Those that this rank takes part in."""
    ops = OPS_OF.get(FORMS[form], [None])
    factors = FACTORS if FORMS[form] in OPS_OF else [UNSCALED]
    sets = [each for each in (hvd.global_process_set, all_but_the_first()) if each.included()]
    return [Row(form, *rest) for rest in itertools.product(ops, factors, dtypes, sets)]


def splits_of(row, place):
    return [1 + (place + other) % 3 for other in range(len(row.members))]


def draw(row, shape, *seed):
    """Small enough that a product of three fits every type."""
    generator = np.random.default_rng([zlib.crc32(str(row).encode()), *seed])
    if row.dtype in TOLERANCES:
        return generator.uniform(-2, 2, shape).astype(row.dtype)
    lowest = 0 if row.dtype in ("uint8", "bool") else -2
    return generator.integers(lowest, 2 if row.dtype == "bool" else 3, shape).astype(row.dtype)


def inputs(row):
    """For each array of the call, every member's value."""

    def length(place):
        return {"allgather": place + 1, "alltoall": sum(splits_of(row, place))}.get(row.kind, 7)

    tails = [(2,), (), (3, 2)] if row.is_grouped else [(2,)]
    places = range(len(row.members))
    return [
        [draw(row, (length(place), *tail), number, place) for place in places]
        for number, tail in enumerate(tails)
    ]


def reduced(row, values):
    prescale, postscale = row.factors
    is_whole = values[0].dtype.kind != "f"
    scaled = np.stack(values).astype("float64") * prescale
    scaled = np.trunc(scaled) if is_whole else scaled
    combine = {"Min": np.min, "Max": np.max, "Product": np.prod}.get(row.op, np.sum)
    result = combine(scaled, axis=0) * postscale / (len(values) if row.op == "Average" else 1)
    return np.trunc(result).astype(values[0].dtype) if is_whole else result


def in_one_process(row, values):
    """Every member's result."""
    count = len(values)
    if row.kind == "allreduce":
        return [reduced(row, values)] * count
    if row.kind == "reducescatter":
        return np.array_split(reduced(row, values), count)
    if row.kind == "allgather":
        return [np.concatenate(values)] * count
    if row.kind == "broadcast":
        return [values[-1]] * count
    ends = [np.cumsum(splits_of(row, place))[:-1] for place in range(count)]
    pieces = [np.split(value, end) for value, end in zip(values, ends)]
    return [np.concatenate(received) for received in zip(*pieces)]


def call(row, arrays):
    options = {"process_set": row.process_set}
    if row.op:
        options["op"] = OPS[row.op]
        options["prescale_factor"], options["postscale_factor"] = row.factors
    if row.kind == "broadcast":
        options["root_rank"] = row.members[-1]
    if row.kind == "alltoall":
        result, received = row.form(arrays[0], splits_of(row, row.place), **options)
        sent = [splits_of(row, place)[row.place] for place in range(len(row.members))]
        assert received.asnumpy().tolist() == sent
        return [result]
    return row.form(arrays, **options) if row.is_grouped else [row.form(arrays[0], **options)]


every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)


@every_form
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_value(form, dtype):
    for row in rows(form, [dtype]):
        print(row)
        everyones = inputs(row)
        arrays = [array(values[row.place]) for values in everyones]
        if dtype == "bool" and (row.op == "Average" or row.factors != UNSCALED):
            with pytest.raises(TypeError, match="Booleans"):
                call(row, arrays)
            continue
        for values, sent, result in zip(everyones, arrays, call(row, arrays), strict=True):
            assert result.dtype == np.dtype(dtype)
            expected = in_one_process(row, values)[row.place]
            assert_close(result.astype("float64"), expected, TOLERANCES.get(dtype, 0))
            assert (result is sent) == row.is_in_place
            assert row.is_in_place or np.array_equal(sent.asnumpy(), values[row.place])


def loss_weights(row, values):
    results = in_one_process(row, values)
    return [draw(row, result.shape, 9, place) for place, result in enumerate(results)]


def numerical_gradient(row, values):
    """Of the sum of the members' losses, each of which is a weighted sum of its result."""
    weights = loss_weights(row, values)
    values = [value.astype("float64") for value in values]
    own = values[row.place]
    step = 1e-6
    gradient = np.zeros(own.shape)
    for index in np.ndindex(own.shape):
        before = in_one_process(row, [value.copy() for value in values])
        moved = [value.copy() for value in values]
        moved[row.place][index] += step
        changes = zip(weights, in_one_process(row, moved), before)
        gradient[index] = sum((weight * (new - old)).sum() for weight, new, old in changes) / step
    return gradient / (len(values) if row.kind in ("allgather", "broadcast") else 1)


@every_form
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_gradient(form, dtype):
    for row in rows(form, [dtype]):
        if row.factors not in (UNSCALED, FACTORS[-1]):
            continue
        print(row)
        everyones = inputs(row)
        arrays = [array(values[row.place]) for values in everyones]
        for each in arrays:
            each.attach_grad()
        if row.is_in_place:
            with mx.autograd.record(), pytest.raises(ValueError, match="in place"):
                call(row, [each * 2 for each in arrays])
            continue
        weights = [array(loss_weights(row, values)[row.place]) for values in everyones]
        with mx.autograd.record():
            losses = [result * weight for result, weight in zip(call(row, arrays), weights)]
        mx.autograd.backward(losses)
        for each, values in zip(arrays, everyones):
            assert_close(each.grad, numerical_gradient(row, values), max(TOLERANCES[dtype], 1e-7))


def leaf(request="write"):
    weight = mx.nd.full(SIZE, RANK + 1)
    weight.attach_grad(request)
    return weight


DIFFERENTIABLE = [
    hvd.allreduce,
    hvd.reducescatter,
    hvd.allgather,
    hvd.alltoall,
    lambda value: hvd.broadcast(value, 0),
]


@pytest.mark.parametrize("collective", DIFFERENTIABLE)
def test_a_second_gradient_is_refused(collective):
    weight = leaf()
    with mx.autograd.record():
        (first,) = mx.autograd.grad(collective(weight) ** 2, [weight], create_graph=True)
        penalty = first**2
    first.wait_to_read()
    with pytest.raises(mx.MXNetError, match="non-differentiable"):
        penalty.backward()


def test_gradients_add_up_and_a_name_may_repeat():
    weight = leaf("add")
    for _ in range(2):
        with mx.autograd.record():
            loss = sum(hvd.allreduce(weight, op=hvd.Sum, name="again") * k for k in (1, 10))
        loss.backward()
    assert_close(weight.grad, [22 * SIZE] * SIZE)


def test_ranks_that_tie_get_what_mxnets_own_max_gives():
    stacked = mx.nd.ones((SIZE, 1))
    own = mx.nd.ones(1)
    for each in (stacked, own):
        each.attach_grad()
    with mx.autograd.record():
        losses = [stacked.max(axis=0) * SIZE, hvd.allreduce(own, op=hvd.Max)]
    mx.autograd.backward(losses)
    assert_close(own.grad, stacked.grad.asnumpy()[RANK])


def test_a_constant_may_be_reduced_in_place_while_recording():
    weight = leaf()
    with mx.autograd.record():
        count = hvd.allreduce_(mx.nd.ones(1) * 2, op=hvd.Sum)
        loss = weight / count
    loss.backward()
    assert_close(weight.grad, [1 / (2 * SIZE)] * SIZE)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize("form", [hvd.allreduce, hvd.allreduce_, hvd.reducescatter])
def test_an_average_of_integers_is_exact_and_rounds_towards_zero(form, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    choices = sorted({low, low + 1, max(low, -4), 0, 1, 5, high - 1, high})
    columns = list(itertools.product(choices, repeat=SIZE))
    means = np.array([math.trunc(Fraction(sum(each), SIZE)) for each in columns], dtype)
    expected = np.array_split(means, SIZE)[RANK] if form is hvd.reducescatter else means
    result = form(array(np.array(columns, dtype)[:, RANK])).asnumpy()
    assert result.dtype == dtype and result.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_long_sum_of_bytes(dtype):
    numbers = mx.nd.arange(1_500_000) % 11
    total = hvd.allreduce((numbers * (RANK + 1)).astype(dtype), op=hvd.Sum, name=dtype)
    assert (total.asnumpy() == numbers.asnumpy() * sum(range(SIZE + 1))).all()


@pytest.mark.parametrize("form", [hvd.grouped_allreduce, hvd.grouped_reducescatter])
def test_a_group_may_mix_types(form):
    dtypes = ["float32", "int32", "float16", "float32"]
    results = form([mx.nd.full(SIZE, 2 * RANK + k, dtype=each) for k, each in enumerate(dtypes)])
    assert [result.dtype for result in results] == [np.dtype(each) for each in dtypes]
    assert_close([result.asnumpy()[0] for result in results], np.arange(4) + SIZE - 1, 1e-3)


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
@every_form
def test_a_sparse_array(form, stype):
    for row in rows(form, ["float32"]):
        if row.factors != UNSCALED or row.is_grouped:
            continue
        (values,) = inputs(row)
        for place, value in enumerate(values):
            value[place::2] = 0
        (result,) = call(row, [array(values[row.place]).tostype(stype)])
        assert result.stype == stype
        assert_close(result, in_one_process(row, values)[row.place])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_rank_may_send_or_get_no_rows(dtype):
    assert_close(hvd.allgather(array(np.ones((RANK, 2), dtype))), np.ones((sum(EVERYONE), 2)))
    one_row = array(np.ones((1, 2), dtype))
    assert_close(hvd.reducescatter(one_row), np.ones((int(RANK == 0), 2)))
    result, _ = hvd.alltoall(one_row, [1] + [0] * (SIZE - 1))
    assert_close(result, np.ones((SIZE * (RANK == 0), 2)))


def test_a_view_changes_its_base_in_place():
    base = mx.nd.full((3, 2), RANK)
    hvd.allreduce_(base[1], op=hvd.Max)
    assert_close(base, [[RANK] * 2, [SIZE - 1] * 2, [RANK] * 2])


def test_the_output_of_a_convolution():
    """It has one of MKL-DNN's memory layouts."""
    images, kernels = mx.nd.full((1, 16, 4, 4), RANK), mx.nd.ones((16, 16, 1, 1))
    output = mx.nd.Convolution(images, kernels, kernel=(1, 1), num_filter=16, no_bias=True)
    assert_close(hvd.allreduce(output, op=hvd.Max), np.full((1, 16, 4, 4), 16 * (SIZE - 1)))


def test_an_array_of_mxnets_numpy_stays_one():
    with mx.np_shape():
        result = hvd.allreduce(mx.np.array(RANK + 1.0), op=hvd.Max)
        assert isinstance(result, mx.np.ndarray) and result.item() == SIZE


def test_a_name_may_be_used_again_at_once():
    results = [hvd.allreduce(mx.nd.full(1, k), op=hvd.Sum, name="same") for k in range(20)]
    assert_close(mx.nd.concat(*results, dim=0), np.arange(20) * SIZE)


def test_named_collectives_may_come_in_any_order():
    results = {
        k: hvd.allreduce(mx.nd.full(1, k), name=f"order{k}") for k in np.roll(range(3), RANK)
    }
    assert_close([results[k].asscalar() for k in range(3)], [0, 1, 2])


@pytest.mark.parametrize("other", ["float64", "int32"])
def test_ranks_that_differ_in_type_all_raise_and_can_go_on(other):
    mine = mx.nd.ones(2, dtype=other if RANK else "float32")
    with pytest.raises(mx.MXNetError, match="Mismatched"):
        hvd.allreduce(mine, name="mixed").wait_to_read()
    assert_close(hvd.allreduce(mx.nd.ones(2), name="mixed"), [1, 1])


ONES = mx.nd.ones(SIZE + 1)
REFUSALS = {
    "Adasum": lambda: hvd.allreduce(ONES, op=hvd.Adasum),
    "Average or": lambda: hvd.reducescatter(ONES, op=hvd.Max),
    "root_rank": lambda: hvd.broadcast(ONES, SIZE),
    "equally": lambda: hvd.alltoall(ONES),
    "Sum of splits": lambda: hvd.alltoall(ONES, [SIZE + 1] * SIZE),
    "add_process_set": lambda: hvd.allreduce(ONES, process_set=hvd.ProcessSet([0])),
    "an array of MXNet": lambda: hvd.allreduce(np.ones(1)),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_served_raises(words):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        REFUSALS[words]()


def test_a_rank_outside_the_process_set_raises():
    process_set = all_but_the_first()
    if RANK == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in"):
            hvd.allreduce(ONES, process_set=process_set)
    assert_close(hvd.allreduce(ONES), np.ones(SIZE + 1))
