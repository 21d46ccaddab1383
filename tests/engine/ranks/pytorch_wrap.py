"""The wrap keeps the optimizer, and broadcast_optimizer_state moves nothing but state."""

import copy
import pickle

import horovod.torch as hvd
import pytest
import torch
from horovod import data

from tests.engine.ranks.pytorch_common import (
    RANK,
    SGD,
    Model,
    OneProcess,
    assert_as_one_process,
    assert_same_on_all_ranks,
    plain_loss,
    take_steps,
)

pytestmark = pytest.mark.filterwarnings("error")


class Damped(SGD):
    def __init__(self, parameters, damping):
        super().__init__(parameters, 0.1, momentum=0.9)
        self.damping = damping

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= self.damping
        super().step()


def test_state_attributes_and_a_step_of_the_users_own_are_kept():
    def train(model, way):
        optimizer = Damped(model.parameters(), 0.5)
        take_steps(model, optimizer, OneProcess())
        take_steps(model, way.wrap(optimizer, model), way)

    assert_as_one_process(train)


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_steers_and_each_hook_runs_once(scheduler_first):
    def train(model, way):
        optimizer, calls = SGD(model.parameters(), 1.0), []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        optimizer = optimizer if scheduler_first else way.wrap(optimizer, model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer = way.wrap(optimizer, model)
        optimizer.load_state_dict(optimizer.state_dict())
        for step in range(3):
            # No hook sees these gradients, so only step() can average them.
            gradients = torch.autograd.grad(way.loss(model, step), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.grad = gradient
            optimizer.step()
            scheduler.step()
        assert len(calls) == 3

    assert_as_one_process(train)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_averaging(clone):
    def train(model, way):
        optimizer = way.wrap(torch.optim.Adam(model.parameters(), 0.1), model)
        take_steps(model, optimizer, way, [0])
        twin, twins_optimizer = clone((model, optimizer))
        take_steps(twin, twins_optimizer, way, [1, 2])
        model.load_state_dict(twin.state_dict())

    assert_as_one_process(train, groups=2)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_optimizers_that_share_parameters_take_turns(op):
    def train(model, way):
        whole = way.wrap(SGD(model.parameters(), 0.1), model)
        head = way.wrap(SGD(model.head.parameters(), 0.3), model)
        for step, optimizers in enumerate([[whole], [head], [whole, head], [whole]]):
            model.zero_grad()
            way.loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert_as_one_process(train, op=op)


def test_a_dropped_optimizer_averages_no_more():
    model, alone = Model(), Model()
    hvd.DistributedOptimizer(SGD(model.parameters(), 0.1))
    for each in (model, alone):
        plain_loss(each, RANK, 0).backward()
    assert torch.equal(model.head.weight.grad, alone.head.weight.grad)


@pytest.mark.parametrize("groups", [None, 1])
def test_parameters_that_are_unfrozen_or_added_later(groups):
    def train(model, way):
        model.body.requires_grad_(False)
        model.extra.requires_grad_(False)
        optimizer = SGD([*model.body.parameters(), *model.head.parameters()], 0.1, weight_decay=0.1)
        optimizer = way.wrap(optimizer)
        take_steps(model, optimizer, way)
        model.body.requires_grad_(True)
        take_steps(model, optimizer, way)
        optimizer.add_param_group({"params": model.extra.requires_grad_(True).parameters()})
        take_steps(model, optimizer, way)
        model.head.requires_grad_(False)
        take_steps(model, optimizer, way)

    assert_as_one_process(train, groups=groups)


def trained(kind, model):
    optimizer = kind(model.parameters(), 0.05)

    def closure():
        optimizer.zero_grad()
        loss = plain_loss(model, 0, 0)
        loss.backward()
        return loss

    optimizer.step(closure)
    return optimizer


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS, SGD])
@pytest.mark.parametrize("with_state", [[], [1], [0]], ids=["none", "the root", "another"])
def test_every_rank_gets_the_roots_state_and_no_weight_moves(kind, with_state):
    def optimizer_of(rank, model):
        return trained(kind, model) if rank in with_state else kind(model.parameters(), 1 + rank)

    expected, model = optimizer_of(1, Model()), Model()
    optimizer = hvd.DistributedOptimizer(optimizer_of(RANK, model))
    before = copy.deepcopy(model.state_dict())
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    got, wanted = optimizer.state_dict(), expected.state_dict()
    assert got["param_groups"] == wanted["param_groups"]
    torch.testing.assert_close(got["state"], wanted["state"], rtol=0, atol=0)


def test_optimizers_that_differ_are_refused_on_every_rank():
    model = Model()
    optimizer = SGD((model.head if RANK else model).parameters(), 0.1)
    with pytest.raises(ValueError, match="hold different parameters"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@pytest.mark.parametrize("form", ["state_dict", "named_parameters", "parameters"])
def test_parameters_are_broadcast_in_each_documented_form(form):
    model = torch.nn.Conv2d(2, 3, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    model.weight.data += RANK
    hvd.broadcast_parameters(getattr(model, form)(), 0)
    assert_same_on_all_ranks(model)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


class Versioned(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(1, 1)
        self.extra = extra

    def get_extra_state(self):
        return copy.deepcopy(self.extra)

    def set_extra_state(self, state):
        self.extra = state


EXTRAS = {
    "a tensor": lambda number: torch.tensor([number]),
    "objects": lambda number: {"seen": {"a", "b", "c"}, "scale": [torch.ones(2) * number]},
}


@pytest.mark.parametrize("kind", EXTRAS)
def test_extra_state_is_left_alone_if_equal_and_else_refused(kind):
    model = Versioned(EXTRAS[kind](1))
    model.weight.data += RANK
    hvd.broadcast_parameters(model.state_dict(), 0)
    assert_same_on_all_ranks(model)

    model.extra = EXTRAS[kind](RANK)
    with pytest.raises(ValueError, match="cannot set _extra_state"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    model.load_state_dict(hvd.broadcast_object(model.state_dict()))
    number = model.extra if kind == "a tensor" else model.extra["scale"][0]
    assert not number.any()


@pytest.mark.parametrize("queue_size", [0, 2])
def test_an_asynchronous_loader_gives_each_epoch_whole(queue_size):
    class Counting(data.BaseDataLoader):
        def _iterate(self):
            yield from range(5)

    class Ahead(data.AsyncDataLoaderMixin, Counting):
        pass

    loader = Ahead(queue_size)
    assert [batch for _ in range(2) for batch in loader] == [*range(5)] * 2


def test_an_optimizer_in_a_checkpoint_that_one_rank_holds_is_no_twin():
    checkpoint = pickle.dumps(hvd.DistributedOptimizer(SGD(Model().parameters(), 1)))
    loaded = pickle.loads(checkpoint) if RANK == 0 else None
    assert_as_one_process(
        lambda model, way: take_steps(model, way.wrap(SGD(model.parameters(), 1)), way)
    )
    del loaded
