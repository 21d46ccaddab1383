"""A run that commits, fails, restores and syncs ends where an unbroken run does."""

import random
import threading
from collections import Counter, deque

import horovod.torch as hvd
import numpy as np
import pytest
import torch
from horovod.torch.elastic import state as states
from torch import nn

from tests.engine.ranks.pytorch_common import RANK, SGD, SIZE, Model, plain_loss

STEPS = 4
OPTIMIZERS = [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad, torch.optim.ASGD]
OPTIMIZERS += [lambda parameters, rate: SGD(parameters, rate, momentum=0.9)]


class Counting(Model):
    """With state that is neither a parameter nor a buffer."""

    calls = None

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


class MovingAverage:
    """It has no state_dict(), and refers to the model."""

    def __init__(self, model):
        self.model = model
        self.bias = model.head.bias.detach().clone()

    def update(self):
        self.bias.lerp_(self.model.head.bias.detach(), 0.5)


class Job:
    """It uses its objects through its own names for them, as scripts do."""

    def __init__(self, make_optimizer, offset=0):
        self.model = Counting()
        self.model.calls = [offset]
        self.model.head.bias.data += offset
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.float64) + offset)
        optimizer = make_optimizer([*self.model.parameters(), self.gain], 0.1 + offset)
        self.optimizer = hvd.DistributedOptimizer(optimizer)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.5)
        self.scaler = torch.amp.GradScaler(self.gain.device.type, 4 + offset, growth_interval=1)
        self.average = MovingAverage(self.model)
        self.plain = {
            "seen": torch.zeros(()) + offset,
            "array": np.zeros(2) + offset,
            "history": [[offset]],
            "recent": deque([offset], 2),
            "counts": Counter(a=offset),
        }
        self.state = hvd.elastic.TorchState(
            self.model,
            self.optimizer,
            scheduler=self.scheduler,
            nested={"schedulers": [self.warm_up], "gain": self.gain},
            scaler=self.scaler,
            average=self.average,
            step=offset,
            **self.plain,
        )

    def take_a_step(self, fails=False):
        self.model.calls.append(self.state.step)
        self.plain["seen"] += 1
        self.plain["array"] += 2
        self.plain["history"][0].append(self.state.step)
        self.plain["recent"].append(self.state.step)
        self.plain["counts"]["a"] += 1
        self.scaler.scale(self.gain * plain_loss(self.model, RANK, self.state.step)).backward()
        self.scaler.unscale_(self.optimizer)
        if fails:
            return
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.warm_up.step()
        self.average.update()
        self.state.step += 1

    def train_until(self, step):
        while self.state.step < step:
            self.take_a_step()
            self.state.commit()
        return self

    def summary(self):
        assert all(getattr(self.state, name) is value for name, value in self.plain.items())
        tensors = [*self.model.parameters(), self.gain, self.average.bias]
        rate = self.optimizer.param_groups[0]["lr"]
        numbers = self.model.calls, rate, self.scaler.get_scale(), repr(self.plain)
        return [tensor.tolist() for tensor in tensors], numbers


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("committed", [0, 2])
def test_going_back_to_a_commit_twice(committed, make_optimizer):
    job = Job(make_optimizer).train_until(committed)
    for _ in range(2):
        job.take_a_step()
        job.take_a_step(fails=True)
        job.state.restore()
    expected = Job(make_optimizer).train_until(STEPS).summary()
    assert job.train_until(STEPS).summary() == expected


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("then_fails", [False, True])
@pytest.mark.parametrize("committed", [0, 2])
def test_a_new_worker_gets_what_rank_0_has_now(committed, then_fails, make_optimizer):
    job = Job(make_optimizer).train_until(committed)
    job.take_a_step()  # and no commit, as before check_host_updates()
    if RANK:
        job = Job(make_optimizer, offset=RANK)
    job.state.sync()
    if then_fails:
        job.take_a_step()
        job.state.restore()
    expected = Job(make_optimizer).train_until(STEPS).summary()
    assert job.train_until(STEPS).summary() == expected


def test_run_syncs_before_the_function_and_calls_nothing_else():
    state, resets = hvd.elastic.TorchState(epoch=0), []
    state.register_reset_callbacks([lambda: resets.append(1)])
    state.epoch = 7 + RANK  # as after reading a checkpoint
    assert hvd.elastic.run(lambda state, more: state.epoch + more)(state, 1) == 8
    state.check_host_updates()
    assert not resets
    state.on_reset()
    assert resets == [1]


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its state_dict() holds another scheduler, and through that the optimizer."""

    def __init__(self, optimizer):
        self.after = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs


class Clock:
    def __init__(self):
        self.count, self.callback, self.lock = 0, self.tick, threading.Lock()

    def tick(self):
        self.count += 1

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


@pytest.mark.parametrize("action", ["sync", "restore"])
def test_objects_keep_what_they_refer_to(action):
    optimizer = SGD(Model().parameters(), 1)
    scheduler, counter, generator = WarmUp(optimizer), Clock(), random.Random(0)
    table = torch.arange(SIZE)
    values = {"counter": counter, "all": [counter], "generator": generator, "part": table[RANK]}
    state = hvd.elastic.TorchState(optimizer=optimizer, scheduler=scheduler, **values)
    if RANK or action == "restore":
        generator.random()
        counter.tick()
    getattr(state, action)()
    counter.callback()
    assert scheduler.after.optimizer is optimizer
    assert state.counter is state.all[0] is counter and counter.count == 1 and counter.lock
    assert generator.random() == random.Random(0).random()
    assert table.tolist() == list(range(SIZE))


def test_objects_that_are_assigned_later():
    state = hvd.elastic.TorchState(Model(), best=None, models=[])
    state.model, state.models = None, [model := Model()]
    if RANK == 0:  # the others are new workers
        state.best = Model()
        state.best.head.bias.data.fill_(7)
    state.sync()
    model.head.bias.data += 1
    state.best.head.bias.data += 1
    state.restore()
    assert state.models[0] is model and model.head.bias == Model().head.bias
    assert state.model is None and state.best.head.bias == 7


def test_a_value_that_cannot_be_sent_raises_on_all_ranks():
    state = hvd.elastic.TorchState(value=None)
    state.value = None if RANK else (number for number in [1])
    with pytest.raises(Exception, match="cannot pickle"):
        state.sync()


def test_a_registered_handler_takes_over_its_type():
    class Seeds(states.StateHandler):
        def save(self):
            self.saved = self.value.getstate()

        def restore(self):
            self.value.setstate(self.saved)

    registry = states.get_handler_registry()
    states.set_handler_registry([(random.Random, Seeds), *registry])
    generator = random.Random(0)
    state = hvd.elastic.TorchState(generator=generator)
    states.set_handler_registry(registry)
    state.commit()
    first = generator.random()
    state.restore()
    assert generator.random() == first


@pytest.mark.parametrize("length", range(1, 3 * SIZE + 2))
def test_the_sampler_shares_out_what_is_left_however_little(length):
    for batches_done in range(length // SIZE + 2):
        sampler = hvd.elastic.ElasticSampler(range(length), seed=length)
        state = hvd.elastic.TorchState(sampler=sampler)
        done = list(sampler)[:batches_done]
        for batch in range(batches_done):
            sampler.record_batch(batch, 1)
        state.commit()
        sampler.record_batch(batches_done, 1)
        state.restore()
        shares = hvd.allgather_object((done, list(sampler)))
        before, after = ({index for share in each for index in share} for each in zip(*shares))
        assert before | after == set(range(length)) and not before & after
        assert {len(share) for _, share in shares} == {len(sampler)} == {-(-len(after) // SIZE)}
