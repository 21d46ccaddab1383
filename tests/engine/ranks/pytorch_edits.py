"""What a script does to its gradients before the step counts as in one process, or all raise."""

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from tests.engine.ranks.pytorch_common import (
    RANK,
    SGD,
    SIZE,
    Model,
    OneProcess,
    OneRank,
    assert_as_one_process,
    assert_same_on_all_ranks,
    batch_of,
    join,
    plain_loss,
    skipping,
    take_steps,
)

pytestmark = pytest.mark.filterwarnings("error")


def clip(optimizer, parameters):
    nn.utils.clip_grad_norm_(parameters, 0.01)


def unscale(optimizer, parameters):
    scaler = torch.amp.GradScaler(parameters[0].device.type)
    scaler.scale(torch.ones(()))
    scaler.unscale_(optimizer)


def through_data(optimizer, parameters):
    parameters[-1].grad.data.neg_()


def replace(optimizer, parameters):
    parameters[0].grad = parameters[0].grad / 3


def drop(optimizer, parameters):
    parameters[0].grad = None


EDITS = [clip, unscale, through_data, replace]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("cause", ["all ran too few passes", "one ran too few", "a deadlock"])
def test_an_edit_before_the_average_raises_on_all_ranks(cause, edit):
    model = Model()
    passes = 1 if cause == "a deadlock" else 2
    optimizer = hvd.DistributedOptimizer(
        SGD(model.parameters(), 1), backward_passes_per_step=passes
    )
    with pytest.raises(RuntimeError, match="changed before they were averaged"):
        if cause == "a deadlock" and RANK:
            hvd.barrier()
        for step in range(2 if cause == "one ran too few" and RANK else 1):
            plain_loss(model, RANK, step).backward()
        if cause == "a deadlock" and not RANK:
            hvd.barrier()
        edit(optimizer, list(model.parameters()))
        optimizer.step()
    optimizer.set_backward_passes_per_step(1)
    take_steps(model, optimizer, OneRank(), [0])  # the error has left nothing under way
    assert_same_on_all_ranks(model)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("edit", [*EDITS, drop])
@pytest.mark.parametrize("idle_rank", [None, 1])
def test_an_edit_counts_once_and_reaches_a_rank_that_ran_no_pass(idle_rank, edit, op):
    def unless_idle(model, rank, step):
        return skipping(model, rank, 2) * (rank != idle_rank)

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5, weight_decay=0.1), model)
        for step in range(2):
            optimizer.zero_grad()
            if isinstance(way, OneProcess) or idle_rank != RANK:
                way.loss(model, step, unless_idle).backward()
                edit(optimizer, list(model.parameters()))
            optimizer.step()

    assert_as_one_process(train, op=op)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts_once_while_a_rank_has_joined(edit):
    model, expected = Model(), Model()
    optimizer, plain = (
        hvd.DistributedOptimizer(SGD(model.parameters(), 1)),
        SGD(expected.parameters(), 1),
    )
    (sum(plain_loss(expected, rank, 0) for rank in range(1, SIZE)) / SIZE).backward()
    edit(plain, list(expected.parameters()))
    plain.step()
    if RANK:
        plain_loss(model, RANK, 0).backward()
        edit(optimizer, list(model.parameters()))
        optimizer.step()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
    join()


ADDITIONS = {
    "in place": lambda weight, own: weight.grad.add_(own),
    "through data": lambda weight, own: weight.grad.data.add_(own),
    "as new data": lambda weight, own: setattr(weight.grad, "data", weight.grad + own),
    "as a new tensor": lambda weight, own: setattr(weight, "grad", weight.grad + own),
}


@pytest.mark.parametrize("addition", ADDITIONS)
@pytest.mark.parametrize("further_pass", [False, True])
def test_a_ranks_own_gradient_that_is_added_later_is_averaged(further_pass, addition):
    def of_the_head(model, rank, step):
        return model.head(batch_of(rank, step)).square().mean()

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.1), model)
        for step in range(3):
            optimizer.zero_grad()
            way.loss(model, step).backward()
            (own,) = torch.autograd.grad(way.loss(model, 5 + step), model.body.weight)
            ADDITIONS[addition](model.body.weight, own)
            if further_pass:
                way.loss(model, step, of_the_head).backward()
            optimizer.step()

    assert_as_one_process(train)


@pytest.mark.parametrize("length", [SIZE, 2**21 + SIZE])
def test_additions_that_differ_only_in_their_place_are_averaged(length):
    weight = nn.Parameter(torch.zeros(length))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1))
    (0 * weight).sum().backward()
    weight.grad.data[RANK * (length // SIZE)] += SIZE
    optimizer.step()
    assert weight[:: length // SIZE][:SIZE].tolist() == pytest.approx([-1] * SIZE)


def test_an_addition_to_a_sum_raises_on_all_ranks():
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 1), op=hvd.Sum)
    plain_loss(model, RANK, 0).backward()
    model.head.bias.grad += RANK
    with pytest.raises(RuntimeError, match="in different ways"):
        optimizer.step()


def test_a_ranks_own_gradient_may_be_thrown_away():
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        way.loss(model).backward()
        model.extra.zero_grad()
        model.body.zero_grad(set_to_none=False)
        optimizer.step()

    assert_as_one_process(train, backward_passes_per_step=2)


def test_a_failure_in_backward_is_raised_under_skip_synchronize():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1), gradient_predivide_factor=2.0 + RANK)
    weight.sum().backward()
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched"), optimizer.skip_synchronize():
        optimizer.step()
    assert weight.item() == 0


def test_clipping_while_another_rank_runs_a_further_pass_raises_on_all():
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), model.named_parameters())
    skipping(model, RANK, 2).backward()
    with pytest.raises(RuntimeError, match=r"synchronize\(\) on all ranks"):
        if RANK == 0:
            model.extra(batch_of(RANK)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_a_steps_passes_raises_on_all_ranks(edit):
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 1), backward_passes_per_step=2)
    plain_loss(model, RANK, 0).backward()
    if RANK == 0:
        edit(optimizer, list(model.parameters()))
    with pytest.raises(RuntimeError, match="changed before they were averaged"):
        plain_loss(model, RANK, 1).backward()


def test_gradients_that_are_views_of_one_tensor_accumulate_without_a_false_alarm():
    def joined(model, rank, step):
        biases = torch.cat([model.body.bias, model.extra.bias][: 2 - step % 2])
        return (biases * batch_of(rank, step, biases.shape)).sum()

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        for step in range(4):
            way.loss(model, step, joined).backward()
        optimizer.step()

    assert_as_one_process(train, backward_passes_per_step=5)


def test_the_smallest_addition_is_averaged():
    weight = nn.Parameter(torch.zeros(1000, 1000))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1))
    weight.sum().backward()
    weight.grad[0, 0] += 1e-4 * RANK
    optimizer.step()
    assert hvd.allgather_object(weight[0, 0].item()) == [weight[0, 0].item()] * SIZE
    assert weight[0, 0].item() == pytest.approx(-1 - 1e-4 * (SIZE - 1) / 2, abs=1e-6)
