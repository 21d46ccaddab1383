"""Every collective, against the same sum in one process.

A row of the table is a Call. Every rank draws the tensors of all ranks from the row's seed, so it
can work out the right answer alone.
"""

import functools
import itertools
import math
import zlib
from dataclasses import dataclass, replace
from fractions import Fraction

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.engine.ranks.basics import *  # noqa: F403  # noqa: F403
from tests.engine.ranks.objects import *  # noqa: F403

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
EVERYONE = tuple(range(SIZE))
WITHOUT_RANK_0 = EVERYONE[1:]  # so that a rank's place in the set is not its rank

OPS = {"Sum": hvd.Sum, "Average": hvd.Average, "Min": hvd.Min, "Max": hvd.Max}
OPS |= {"Product": hvd.Product}
INTEGERS = [tf.as_dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
INEXACT = [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128]
TOLERANCES = {tf.float16: 4e-3, tf.bfloat16: 2e-2, tf.float32: 1e-5, tf.float64: 1e-12}
ALLREDUCES = ["allreduce", "grouped_allreduce"]
SPARSE = ["sparse_allreduce", "grouped_sparse_allreduce"]
SCATTERS = ["reducescatter", "grouped_reducescatter"]
COPIES = ["allgather", "grouped_allgather", "broadcast", "broadcast_", "alltoall"]
FACTORS = [(1.0, 1.0), (0.5, 3.0), (-0.7, 0.3)]


@pytest.fixture
def horovod():
    return hvd


@pytest.fixture(scope="module")
def process_sets():
    subset = hvd.add_process_set(hvd.ProcessSet(WITHOUT_RANK_0))
    yield {EVERYONE: hvd.global_process_set, WITHOUT_RANK_0: subset}
    hvd.remove_process_set(subset)


@dataclass(frozen=True)
class Call:
    collective: str
    dtype: tf.DType
    op: str | None = None
    factors: tuple[float, float] = (1.0, 1.0)
    members: tuple[int, ...] = EVERYONE
    joined: tuple[int, ...] = ()

    @property
    def kind(self):
        return self.collective.removeprefix("grouped_").removesuffix("_")

    @property
    def senders(self):
        return [rank for rank in self.members if rank not in self.joined]

    @property
    def error(self):
        """What every member must raise, if anything."""
        compares = self.op in ("Min", "Max", "Product")
        if self.kind == "sparse_allreduce" and (compares or self.factors != (1.0, 1.0)):
            return NotImplementedError
        if (self.dtype, self.op) == (tf.bool, "Average") or (self.dtype.is_complex and compares):
            return TypeError
        if (self.kind == "reducescatter" and compares) or (
            self.joined and self.kind != "allreduce"
        ):
            return tf.errors.OpError
        return None


def table(collectives, dtypes, factors=FACTORS[:1], **fields):
    calls = []
    for collective, dtype in itertools.product(collectives, dtypes):
        if collective in COPIES:
            calls.append(Call(collective, dtype, **fields))
            continue
        signed = [pair for pair in factors if pair[0] > 0 or not dtype.is_unsigned]
        for op, pair in itertools.product(OPS, factors[:1] if dtype == tf.bool else signed):
            calls.append(Call(collective, dtype, op, pair, **fields))
    return calls


# ---- What the ranks send ----


def splits_of(call, rank):
    return [(rank + receiver) % 3 for receiver in call.members]


def rows_of(call, rank):
    """The ranks' lengths differ where they may, and neither 2 nor 3 divides the others."""
    if call.kind == "alltoall":
        return sum(splits_of(call, rank))
    return 2 * rank if call.kind in ("allgather", "sparse_allreduce") else 5


def indices_of(call, rank):
    return [(rank + row) % 3 for row in range(rows_of(call, rank))]


def tensor_of(call, rank):
    """Small whole numbers give ties and zeros. Other integers go up to the ends of their type."""
    draw = np.random.default_rng([zlib.crc32(repr(call).encode()), rank])
    shape = (rows_of(call, rank), 4)
    small = draw.integers(0 if call.dtype.is_unsigned else -2, 3, shape)
    if call.dtype.is_complex:
        return tf.cast(small + 1j * small[::-1], call.dtype)
    may_be_large = call.op not in ("Sum", "Product") and call.factors == (1.0, 1.0)
    if not (call.dtype.is_integer and may_be_large and call.kind != "sparse_allreduce"):
        return tf.cast(small, call.dtype)
    low, high = call.dtype.min, call.dtype.max
    large = draw.integers(low, high, shape, call.dtype.as_numpy_dtype, endpoint=True)
    large[:, :2] = np.array([low, high], large.dtype)
    return tf.constant(large)


def with_horovod(call, tensor, process_set):
    """A grouped collective gets another tensor first, of another shape."""
    options = {"process_set": process_set}
    if call.op:
        prescale, postscale = call.factors
        options |= {"op": OPS[call.op], "prescale_factor": prescale, "postscale_factor": postscale}
    companion = tf.ones(7, tensor.dtype)
    if call.kind == "sparse_allreduce":
        indices = tf.constant(indices_of(call, RANK), tf.int32)
        tensor = tf.IndexedSlices(tensor, indices, tf.constant([3, 4]))
        if call.collective == "sparse_allreduce":
            return tf.convert_to_tensor(hvd.allreduce(tensor, **options))
        return tf.convert_to_tensor(hvd.grouped_allreduce([tf.ones(7), tensor], **options)[1])
    root = call.members[-1]
    collectives = {
        "allreduce": lambda: hvd.allreduce(tensor, **options),
        "grouped_allreduce": lambda: hvd.grouped_allreduce([companion, tensor], **options)[1],
        "reducescatter": lambda: hvd.reducescatter(tensor, **options),
        "grouped_reducescatter": lambda: hvd.grouped_reducescatter([companion, tensor], **options)[
            1
        ],
        "allgather": lambda: hvd.allgather(tensor, **options),
        "grouped_allgather": lambda: hvd.grouped_allgather([companion, tensor], **options)[1],
        "broadcast": lambda: hvd.broadcast(tensor, root, **options),
        "broadcast_": lambda: in_place(companion, tensor, root, options),
        "alltoall": lambda: hvd.alltoall(tensor, splits_of(call, RANK), **options)[0],
    }
    return collectives[call.collective]()


def in_place(companion, tensor, root, options):
    variables = [tf.Variable(companion), tf.Variable(tensor)]  # which have the same name
    hvd.broadcast_(variables, root, **options)
    return tf.identity(variables[1])


# ---- The same in one process ----


def share_of(call, whole, rank):
    if call.kind != "reducescatter":
        return whole
    rows = np.array_split(np.arange(5), len(call.members))[call.members.index(rank)]
    return whole[rows[0] : rows[-1] + 1]


def reduce_integers(call, tensors):
    """In Python's integers, which are exact. A scaled integer is rounded towards zero."""
    prescale, postscale = (1 if factor == 1 else factor for factor in call.factors)
    reduce = {"Sum": sum, "Average": sum, "Min": min, "Max": max, "Product": math.prod}[call.op]
    divisor = len(call.members) if call.op == "Average" else 1

    def one(numbers):
        total = reduce([int(int(number) * prescale) for number in numbers])
        return int(Fraction(total * postscale) / divisor)

    columns = np.stack(tensors, axis=-1)
    results = [[one(numbers) for numbers in row] for row in columns]
    return tf.constant(np.array(results, call.dtype.as_numpy_dtype))


def reduce_floats(call, tensors):
    prescale, postscale = call.factors
    scaled = [tensor * prescale for tensor in tensors]
    reduce = {
        "Sum": lambda: sum(scaled),
        "Average": lambda: sum(scaled) / len(call.members),
        "Min": lambda: tf.reduce_min(scaled, axis=0),
        "Max": lambda: tf.reduce_max(scaled, axis=0),
        "Product": lambda: math.prod(scaled),
    }
    return reduce[call.op]() * postscale


def with_a_divided_gradient(tensor, size):
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return tensor
    constant = tf.stop_gradient(tensor)
    return constant + (tensor - constant) / size


def in_one_process(call, tensors, rank):
    """What `rank` should get. `tensors` holds the tensor of each sender."""
    size = len(call.members)
    if call.kind == "allgather":
        return with_a_divided_gradient(tf.concat(tensors, axis=0), size)
    if call.kind == "broadcast":
        return with_a_divided_gradient(tensors[-1], size)
    if call.kind == "alltoall":
        parts = [tf.split(each, splits_of(call, s)) for each, s in zip(tensors, call.senders)]
        return tf.concat([each[call.members.index(rank)] for each in parts], axis=0)
    if call.kind == "sparse_allreduce":
        indices = [tf.constant(indices_of(call, sender), tf.int32) for sender in call.senders]
        tensors = [tf.math.unsorted_segment_sum(*pair, 3) for pair in zip(tensors, indices)]
    is_exact = call.dtype.is_integer or call.dtype == tf.bool
    return share_of(call, (reduce_integers if is_exact else reduce_floats)(call, tensors), rank)


def precise(tensor):
    if tensor.dtype.is_complex:
        return tf.cast(tensor, tf.complex128)
    return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor


def assert_close(got, expected, call):
    assert (got.dtype, got.shape) == (call.dtype, expected.shape), call
    if call.dtype not in INEXACT:
        assert got.numpy().tolist() == expected.numpy().tolist(), call
        return
    bound = TOLERANCES[call.dtype.real_dtype] * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(precise(got), expected, rtol=0, atol=bound, err_msg=repr(call))


# ---- Values ----


def check_values(calls, process_sets):
    for call in calls:
        if RANK not in call.senders:
            continue
        send = functools.partial(
            with_horovod, call, tensor_of(call, RANK), process_sets[call.members]
        )
        if call.error:
            with pytest.raises(call.error):
                send()
            continue
        tensors = [precise(tensor_of(call, rank)) for rank in call.senders]
        assert_close(send(), in_one_process(call, tensors, RANK), call)


@pytest.mark.parametrize("members", [EVERYONE, WITHOUT_RANK_0], ids=["all", "subset"])
@pytest.mark.parametrize("collective", [*ALLREDUCES, *SCATTERS, *COPIES, *SPARSE])
def test_values(collective, members, process_sets):
    dtypes = INEXACT if collective in SPARSE else [*INTEGERS, *INEXACT, tf.bool]
    calls = table([collective], dtypes, FACTORS, members=members)
    if collective in SCATTERS:  # the core prints a line for each op that it refuses
        calls = [each for each in calls if not each.error or each.dtype in (tf.bool, tf.float32)]
    check_values(calls, process_sets)


def test_values_while_a_rank_has_joined(process_sets):
    calls = table(ALLREDUCES, [*INTEGERS, *INEXACT, tf.bool], FACTORS[:2], joined=(0,))
    calls += [Call(each, tf.float32, "Sum", joined=(0,)) for each in [*SCATTERS, *SPARSE]]
    calls += table(COPIES, [tf.float32], joined=(0,))
    check_values(calls, process_sets)
    assert hvd.join() in WITHOUT_RANK_0


def test_values_in_a_graph(process_sets):
    dtypes = [tf.int8, tf.uint64, tf.bfloat16, tf.complex64]
    calls = table(["grouped_allreduce", "reducescatter", "allgather", "alltoall"], dtypes)
    calls = [call for call in calls if not call.error]

    @tf.function(autograph=False)
    def graph(tensors):
        return [with_horovod(*pair, process_sets[EVERYONE]) for pair in zip(calls, tensors)]

    for call, got in zip(calls, graph([tensor_of(call, RANK) for call in calls])):
        tensors = [precise(tensor_of(call, rank)) for rank in EVERYONE]
        assert_close(got, in_one_process(call, tensors, RANK), call)


# ---- Gradients ----


def loss_of(tensor, rank):
    """It differs between the ranks and the columns, and has a second derivative."""
    tensor = precise(tensor)
    weights = tf.cast((rank + 1) * tf.range(1, 5), tensor.dtype) / 8
    return tf.math.real(tf.reduce_sum(weights * (tensor + tensor * tensor / 4)))


def two_gradients(outputs_of, tensors, ranks):
    """Of the sum of the ranks' losses, and of the sum of their penalties on that gradient."""
    zero = tf.UnconnectedGradients.ZERO
    with tf.GradientTape() as outer:
        outer.watch(tensors)
        with tf.GradientTape() as inner:
            inner.watch(tensors)
            loss = sum(map(loss_of, outputs_of(tensors), ranks))
        first = inner.gradient(loss, tensors, unconnected_gradients=zero)
        first = [tf.convert_to_tensor(each) for each in first]
        penalty = sum(map(loss_of, first, ranks))
    return first, outer.gradient(penalty, tensors, unconnected_gradients=zero)


def gradients_with_horovod(call, tensor, process_sets):
    def outputs_of(tensors):
        return [with_horovod(call, tensors[0], process_sets[call.members])]

    return [each[0] for each in two_gradients(outputs_of, [tensor], [RANK])]


def gradients_in_one_process(call):
    def outputs_of(tensors):
        return [in_one_process(call, tensors, rank) for rank in call.senders]

    tensors = [precise(tensor_of(call, rank)) for rank in call.senders]
    gradients = two_gradients(outputs_of, tensors, call.senders)
    return [each[call.senders.index(RANK)] for each in gradients]


def check_gradients(calls, process_sets, compile_it=lambda function: function):
    calls = [call for call in calls if not call.error and RANK in call.senders]

    @compile_it
    def gradients(tensors):
        return [gradients_with_horovod(*pair, process_sets) for pair in zip(calls, tensors)]

    for call, got in zip(calls, gradients([tensor_of(call, RANK) for call in calls])):
        for ours, expected in zip(got, gradients_in_one_process(call)):
            assert_close(ours, expected, call)


DIFFERENTIABLE = [
    each for each in [*ALLREDUCES, *SCATTERS, *COPIES, *SPARSE] if each != "broadcast_"
]


@pytest.mark.parametrize("collective", DIFFERENTIABLE)
def test_gradients(collective, process_sets):
    calls = table([collective], INEXACT, FACTORS[:1])
    calls += table([collective], [tf.float32, tf.float64], FACTORS[1:])
    calls += table([collective], [tf.float32], FACTORS[:2], members=WITHOUT_RANK_0)
    check_gradients(calls, process_sets)


def test_gradients_while_a_rank_has_joined(process_sets):
    check_gradients(table(ALLREDUCES, [tf.float32], FACTORS[:2], joined=(0,)), process_sets)
    assert hvd.join() in WITHOUT_RANK_0


def test_gradients_in_a_graph(process_sets):
    calls = [each for each in table(DIFFERENTIABLE, [tf.float32]) if each.op != "Min"]
    calls += [replace(each, members=WITHOUT_RANK_0) for each in calls if each.op == "Product"]
    check_gradients(calls, process_sets, tf.function(autograph=False))


# ---- What the table has no place for ----


def test_a_group_may_mix_types():
    tensors = [tf.constant([2 * RANK]), tf.constant([1.0]), tf.constant([2 * RANK], tf.int16)]
    means = hvd.grouped_allreduce(tensors)
    assert [each.dtype for each in means] == [each.dtype for each in tensors]
    assert [each.numpy().item() for each in means] == [SIZE - 1, 1, SIZE - 1]


def test_a_scalar_is_averaged_but_not_scattered():
    large = tf.constant(2_000_000_000)
    assert hvd.allreduce(large) == large
    for scalar in (large, tf.constant(1j)):
        with pytest.raises(ValueError, match="a scalar has none"):
            hvd.reducescatter(scalar)


def test_fp16_compression_does_not_overflow():
    mean = hvd.allreduce(tf.constant(60_000.0), compression=hvd.Compression.fp16)
    assert mean.numpy() == pytest.approx(60_000, rel=2e-3)


def test_an_infinite_gradient_of_a_broadcast_reaches_only_the_root():
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = hvd.broadcast(weight, 0) * math.inf
    assert tape.gradient(loss, weight) == (0 if RANK else math.inf)


@pytest.mark.parametrize("inplace", [False, True])
def test_variables_of_any_type_are_broadcast(inplace):
    variables = [tf.Variable(tf.cast([RANK], dtype)) for dtype in (tf.bfloat16, *[tf.int32] * 2)]
    hvd.broadcast_variables([*variables, variables[1]], 1, inplace=inplace)
    assert [int(each[0]) for each in variables] == [1, 1, 1]


def test_variables_of_any_length_are_broadcast():
    text, row = tf.Variable("a" * RANK), tf.Variable(tf.ones(RANK), shape=[None])
    hvd.broadcast_variables([text, row], 1)
    assert (text.numpy(), row.numpy().tolist()) == (b"a", [1])


def test_a_function_broadcasts_objects():
    send = hvd.broadcast_object_fn(root_rank=1)
    assert [send(RANK), send([RANK])] == [1, [1]]


def test_a_graph_reads_the_ranks_and_sizes(process_sets):
    subset = process_sets[WITHOUT_RANK_0].process_set_id

    @tf.function
    def graph():
        of_the_set = [hvd.size_op(subset), hvd.process_set_included_op(subset)]
        return [hvd.rank_op(), hvd.local_rank_op(), hvd.size_op(), hvd.local_size_op(), *of_the_set]

    assert list(map(int, graph())) == [RANK, RANK, SIZE, SIZE, SIZE - 1, RANK > 0]


def test_adasum_adds_orthogonal_tensors_and_has_no_gradient():
    mine = tf.Variable(tf.one_hot(RANK, SIZE))
    if not (hvd.mpi_enabled() and hvd.check_num_rank_power_of_2(SIZE)):
        with pytest.raises((NotImplementedError, tf.errors.OpError)):
            hvd.allreduce(mine, op=hvd.Adasum)
        return
    with tf.GradientTape() as tape:
        results = [
            hvd.allreduce(mine, op=hvd.Adasum),
            *hvd.grouped_allreduce([mine], op=hvd.Adasum),
        ]
    np.testing.assert_allclose(results, np.ones((2, SIZE)))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        tape.gradient(results, mine)
