"""The buckets are kept from step to step, and a script never notices them."""

import collections
import copy
import os

import horovod.torch as hvd
import pytest
import torch
from horovod.torch import _library
from torch import nn

from tests.engine.ranks.pytorch_common import (
    EVERYONE,
    ON_A_GPU,
    RANK,
    SGD,
    SIZE,
    Model,
    OneProcess,
    OneRank,
    assert_as_one_process,
    batch_of,
    join,
    plain_loss,
    take_steps,
)

pytestmark = pytest.mark.filterwarnings("error")
OVERLAPS = ON_A_GPU or os.getenv("HOROVOD_SHARED_MEMORY") == "0"
IS_LARGE = "EVERY_MODEL_IS_LARGE" in os.environ


@pytest.fixture
def sent(monkeypatch):
    """The tensors of each collective that starts. They still go to Horovod."""
    tensors, start = [], _library.start

    def noting(function, arguments, result):
        tensors.extend(arguments[:1])
        return start(function, arguments, result)

    monkeypatch.setattr(_library, "start", noting)
    return tensors


def wide_layers(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))).to(dtype)


def step_on_ones(model, optimizer):
    optimizer.zero_grad()
    model(model[0].weight.new_ones(1, 1024)).sum().backward()
    optimizer.step()


@pytest.mark.skipif(IS_LARGE, reason="needs the real limit for a small model")
def test_a_small_models_step_is_one_collective(sent):
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1))
    for step in range(3):
        sent.clear()
        optimizer.zero_grad()
        plain_loss(model, RANK, step).backward()
        optimizer.step()
    assert len(sent) == 1


@pytest.mark.skipif(not OVERLAPS, reason="shared memory needs no buckets")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_buckets_start_during_backward_and_hold_each_gradient_once(sent, dtype):
    model = wide_layers(dtype)
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 1e-3))
    step_on_ones(model, optimizer)
    sent.clear()
    step_on_ones(model, optimizer)
    first_places = [tensor.data_ptr() for tensor in sent]
    sent.clear()
    before_the_last_gradient = []
    model[0].weight.register_hook(lambda _: before_the_last_gradient.append(len(sent)))
    step_on_ones(model, optimizer)

    assert before_the_last_gradient[0] >= 1
    assert [tensor.data_ptr() for tensor in sent] == first_places
    assert {tensor.dtype for tensor in sent[:-1]} == {dtype}
    size = sum(weight.nbytes for weight in model.parameters())
    assert size < sum(tensor.nbytes for tensor in sent) < 1.02 * size


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_bfloat16_gradients_beyond_the_range_of_float16(op):
    def gradient_of(rank):
        numbers = batch_of(rank, shape=(3000,)).abs() * 1e30
        numbers[:2] = torch.tensor([torch.inf, torch.nan]) if rank == 0 else 1
        return numbers.bfloat16()

    weight = nn.Parameter(torch.zeros(3000, dtype=torch.bfloat16))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 0), op=op)
    total = sum(gradient_of(rank).double() for rank in EVERYONE)
    for _ in range(2):
        optimizer.zero_grad()
        weight.backward(gradient_of(RANK))
        expected = (total / OneProcess(op=op).divisor).bfloat16()
        torch.testing.assert_close(weight.grad, expected, equal_nan=True)
        optimizer.step()


def test_a_rank_that_has_joined_adds_zeros_in_bfloat16():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1), op=hvd.Sum)
    if RANK:
        weight.sum().backward()
        optimizer.step()
        assert weight.tolist() == [1 - SIZE] * 2
    join()


def test_gradients_that_the_script_keeps_stay_as_they_were_and_keep_no_bucket():
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1))
    kept, copies = [], []
    for step in range(6):
        optimizer.zero_grad()
        plain_loss(model, RANK, step).backward()
        kept.append([weight.grad for weight in model.parameters()])
        copies.append(copy.deepcopy(kept[-1]))
        optimizer.step()
    torch.testing.assert_close(kept, copies, rtol=0, atol=0)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in kept[-1])


@pytest.mark.parametrize("groups", [None, 2])
def test_one_rank_goes_on_with_a_new_optimizer(groups):
    """It lacks the plan by which the others send their buckets."""

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        take_steps(model, optimizer, way)
        if RANK == 0:
            del optimizer
            optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        take_steps(model, optimizer, way)

    assert_as_one_process(train, groups=groups)


def test_the_parameters_change_their_type_between_steps():
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0))
    for dtype in [torch.float32, torch.float32, torch.float64, torch.float64, torch.float32]:
        optimizer.zero_grad()
        model.to(dtype)
        sum(weight.sum() * (RANK + 1 / 3) for weight in model.parameters()).backward()
        for weight in model.parameters():
            mean = torch.full_like(weight, (SIZE - 1) / 2 + 1 / 3)
            torch.testing.assert_close(weight.grad, mean, rtol=4 * torch.finfo(dtype).eps, atol=0)
        optimizer.step()


def test_a_parameter_grows_between_steps():
    weights = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(SGD(weights, 0))
    for length in [2, 2, 700, 700]:
        optimizer.zero_grad()
        weights[0].data = torch.zeros(length)
        (RANK * (weights[0].sum() + 2 * weights[1].sum())).backward()
        assert weights[0].grad.tolist() == pytest.approx([(SIZE - 1) / 2] * length)
        assert weights[1].grad.tolist() == pytest.approx([SIZE - 1] * 2)
        optimizer.step()


def test_all_ranks_see_a_tiny_change_alike_though_one_keeps_old_gradients():
    weight = nn.Parameter(torch.zeros(100_000))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1))
    kept = []
    for _ in range(4):
        optimizer.zero_grad()
        weight.sum().backward()
        weight.grad.data[0] += 1e-3
        optimizer.step()
        if RANK == 0:
            kept.append(weight.grad)
    assert weight[0].item() == pytest.approx(-4.004)


@pytest.mark.parametrize("ranks_that_convert", [[], [0], EVERYONE], ids=str)
def test_channels_last(ranks_that_convert):
    def make_model():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 1), nn.Conv2d(5, 2, 2)
        return nn.Sequential(*layers).double()

    def loss_of(model, rank, step):
        return (model(batch_of(rank, step, (2, 3, 5, 5))) - 1).square().mean()

    def train(model, way):
        if isinstance(way, OneRank) and RANK in ranks_that_convert:
            model.to(memory_format=torch.channels_last)
        take_steps(model, way.wrap(SGD(model.parameters(), 0.5), model), way, of_rank=loss_of)
        gradient = model[0].weight.grad
        assert gradient.stride() == model[0].weight.stride()

    assert_as_one_process(train, make_model)


def test_a_change_through_data_is_seen_under_autocast():
    weight = nn.Parameter(torch.zeros(100))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1))
    with torch.autocast(weight.device.type, torch.bfloat16):
        for _ in range(2):
            optimizer.zero_grad()
            weight.sum().backward()
            weight.grad.data[0] += 0.01 * (RANK + 1)
            optimizer.step()
    assert weight[0].item() == pytest.approx(-2 - 0.01 * (SIZE + 1))


def test_a_compression_of_ones_own_gets_each_gradient_in_its_shape():
    shapes = collections.Counter()

    class Doubling:
        def compress(gradient):
            shapes[gradient.shape] += 1
            return 2 * gradient, None

        def decompress(total, _):
            return total / 2

    def train(model, way):
        take_steps(model, way.wrap(SGD(model.parameters(), 0.5), model), way)

    assert_as_one_process(train, compression=Doubling)
    assert shapes == collections.Counter(3 * [weight.shape for weight in Model().parameters()])


@pytest.mark.skipif(not ON_A_GPU, reason="needs a GPU")
def test_a_layer_on_a_side_stream():
    """Its gradients are late on the device, when the hooks have long been called."""
    side = torch.cuda.Stream()

    def with_a_slow_branch(model, rank, step):
        batch = batch_of(rank, step)
        side.wait_stream(torch.cuda.current_stream())
        main_branch = model.body(batch)
        with torch.cuda.stream(side):
            branch = model.extra(batch)
            branch.register_hook(lambda _: torch.cuda._sleep(10**8))
        torch.cuda.current_stream().wait_stream(side)
        return (model.head(main_branch + branch) - 1).square().mean()

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        take_steps(model, optimizer, way, of_rank=with_a_slow_branch)

    assert_as_one_process(train)
