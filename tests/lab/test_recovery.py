"""The ranks keep their variables after an interrupt, an error on one of them, or a stall."""

import random
import re

import pytest

from tests.support.jobs import CHOSEN
from tests.support.lab import kernel

pytestmark = pytest.mark.more

# Each defines `model`, `weights()` and `train(steps)`, which calls `after_a_step()`.
PYTORCH = """
import torch, horovod.torch as hvd
hvd.init()
model = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(4)])
optimizer = torch.optim.AdamW(model.parameters())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50, eta_min=1e-4)
hvd.broadcast_parameters(model.state_dict(), 0)
weights = lambda: [each.tolist() for each in model.parameters()]

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(8, 16)) - hvd.rank()).square().mean().backward()
        optimizer.step()
        scheduler.step()
        after_a_step()
"""
KERAS = """
import keras, numpy as np, horovod.tensorflow as hvd
hvd.init()
model = keras.Sequential([keras.Input((16,)), *[keras.layers.Dense(16) for _ in range(4)]])
model.compile(hvd.DistributedOptimizer(keras.optimizers.AdamW()), "mse", jit_compile=False)
model.set_weights(hvd.broadcast_object(model.get_weights()))
weights = lambda: [each.tolist() for each in model.get_weights()]

def train(steps):
    batches = ((np.random.randn(8, 16), np.full((8, 16), hvd.rank())) for _ in range(steps))
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: after_a_step())
    model.fit(batches, callbacks=[callback], shuffle=False, verbose=0)
"""
GLUON = """
import mxnet as mx, horovod.mxnet as hvd
hvd.init()
mx.random.seed(hvd.rank())
model = mx.gluon.nn.Sequential()
model.add(*[mx.gluon.nn.Dense(16, in_units=16) for _ in range(4)])
model.initialize()
trainer = hvd.DistributedTrainer(model.collect_params(), "adam")
hvd.broadcast_parameters(model.collect_params(), 0)
weights = lambda: [each.data().asnumpy().tolist() for each in model.collect_params().values()]

def train(steps):
    for _ in range(steps):
        with mx.autograd.record():
            loss = (model(mx.nd.random.randn(8, 16)) - hvd.rank()).square().mean()
        loss.backward()
        trainer.step(1)
        loss.asscalar()
        after_a_step()
"""
TRAINING = {"pytorch": PYTORCH, "tensorflow": KERAS, "mxnet": GLUON}
COUNTING = """
import time
taken = 0

def after_a_step():
    global taken
    taken += 1
    if taken == announced:
        print("under way", flush=True)
"""
GOES_ON_IN_STEP = """
announced, before, taken_before = None, weights(), taken
train(2)
everyones = hvd.allgather_object((weights(), taken))
assert weights() != before and taken == taken_before + 2, "It has not trained."
assert everyones.count(everyones[0]) == hvd.size(), "The ranks differ."
"""
AS_A_TENSOR = {"pytorch": "torch.tensor", "tensorflow": "np.array", "mxnet": "mx.nd.array"}


@pytest.fixture(scope="module", params=CHOSEN)
def lab(request, tmp_path_factory):
    with kernel(request.param, 2, tmp_path_factory.mktemp("lab")) as lab:
        lab.framework = request.param
        lab.ok(COUNTING + TRAINING[lab.framework] + GOES_ON_IN_STEP)
        yield lab


def interrupt_at_random_moments(lab, times):
    chance = random.Random(0)
    for _ in range(times):
        cell = "announced = taken + 2\ntrain(10**9)"
        result = lab.run(cell, interrupt_after="under way", delay=chance.uniform(0, 0.1))
        assert result.error == "KeyboardInterrupt" and "differ" not in result.text, result.text
        lab.ok(GOES_ON_IN_STEP)


def test_training_goes_on_in_step_after_any_interrupt(lab):
    interrupt_at_random_moments(lab, 12)


@pytest.mark.full
@pytest.mark.parametrize("framework", CHOSEN)
def test_the_same_on_three_ranks_and_many_times(framework, tmp_path):
    with kernel(framework, 3, tmp_path) as lab:
        lab.ok(COUNTING + TRAINING[framework] + GOES_ON_IN_STEP)
        interrupt_at_random_moments(lab, 100)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_typo_on_one_rank_ends_the_cell_with_that_error(lab, rank):
    result = lab.run(f"if hvd.rank() == {rank}:\n    prnt(taken)\nhvd.allgather_object(taken)")
    assert result.error == "NameError" and "prnt" in result.text
    waiting = rf"\[{1 - rank}\] error:\nThis rank stopped .*\n +hvd.allgather_object\(taken\)\n"
    assert re.search(waiting, result.text), result.text
    assert "differ" not in result.text
    lab.ok(GOES_ON_IN_STEP)


def test_an_error_that_leaves_different_weights_says_so(lab):
    spoil = {
        "pytorch": "model[0].bias.data += 1",
        "tensorflow": "model.layers[0].bias.assign_add(np.ones(16))",
        "mxnet": "model[0].bias.data()[:] += 1",
    }[lab.framework]
    result = lab.run(f"if hvd.rank() == 0:\n    {spoil}\n    1 / 0\ntrain(2)")
    assert result.error == "ZeroDivisionError" and "weights differ in: model." in result.text
    assert "This rank stopped at a collective" in result.text, result.text
    lab.ok(COUNTING + TRAINING[lab.framework] + GOES_ON_IN_STEP)


@pytest.mark.parametrize("call", ["init", "shutdown"])
def test_a_start_or_an_end_on_one_rank_is_named(lab, call):
    result = lab.run(f"if hvd.rank() == 0:\n    hvd.{call}()")
    assert f"Every rank must call hvd.{call}(), but rank 1 left this cell" in result.text
    lab.ok(GOES_ON_IN_STEP)


def test_a_collective_of_one_rank_is_named_and_reaches_no_later_cell(lab):
    tensor = AS_A_TENSOR[lab.framework]
    start = "hvd.allreduce_async" if lab.framework == "pytorch" else "hvd.allreduce"
    result = lab.run(f"if hvd.rank() == 0:\n    pending = {start}({tensor}([100.0]), name='stray')")
    assert result.error and re.search("rank 1 is missing from .*It has finished", result.text)
    lab.ok(f"assert hvd.allreduce({tensor}([2.0 * hvd.rank()]), name='stray')[0] == 1")
    lab.ok(GOES_ON_IN_STEP)


@pytest.mark.full
def test_an_interrupt_frees_ranks_that_all_wait(lab):
    cell = "hvd.allgather_object(1) if hvd.rank() else hvd.broadcast_object(1)"
    result = lab.run(cell, interrupt_after="", delay=0.5)
    assert result.error and "Stall: rank" in result.text and "Traceback" not in result.text
    lab.ok(GOES_ON_IN_STEP)


def test_an_interrupt_ends_a_sleep_after_a_collective(lab):
    cell = "hvd.allgather_object(1)\nprint('asleep', flush=True)\ntime.sleep(3600)"
    assert lab.run(cell, interrupt_after="asleep").error == "KeyboardInterrupt"
    lab.ok(GOES_ON_IN_STEP)


def test_a_handler_gets_one_interrupt_and_may_use_collectives(lab):
    cell = "announced = taken + 2\ntry:\n    train(10**9)\nexcept KeyboardInterrupt:\n"
    cell += "    time.sleep(3)\n    print('saved', hvd.allgather_object(hvd.rank()))"
    assert lab.ok(cell, interrupt_after="under way").count("saved [0, 1]") == 2
    lab.ok(GOES_ON_IN_STEP)


def test_a_caught_error_and_an_unusual_model_hide_no_difference(pytorch, tmp_path):
    with kernel("pytorch", 2, tmp_path) as lab:
        lab.ok(PYTORCH + "odd = torch.nn.ParameterList([torch.eye(2).to_sparse()])")
        step = "%%capture\nmodel(torch.ones(16)).sum().backward()\n1 / hvd.rank()\noptimizer.step()"
        assert "weights differ in: model." in lab.ok(step)
        assert "differ" not in lab.run("hvd.barrier()\n1 / 0").text  # it is said once


def test_a_model_can_be_built_again_after_an_error_on_one_rank(lab):
    assert lab.run("1 / hvd.rank()\ntrain(2)").error == "ZeroDivisionError"
    lab.ok(COUNTING + TRAINING[lab.framework] + GOES_ON_IN_STEP)


def test_process_sets_outlast_a_recovery_and_a_join_does_not(pytorch, tmp_path):
    with kernel("pytorch", 2, tmp_path) as lab:
        lab.ok("import os, torch, horovod.torch as hvd\nrank = int(os.environ['HOROVOD_RANK'])")
        before_the_start = lab.run("1 / rank\nhvd.init()")
        assert before_the_start.error == "ZeroDivisionError"
        lab.ok("os.environ['HOROVOD_DYNAMIC_PROCESS_SETS'] = '1'\nfirst = hvd.ProcessSet([0])")
        lab.ok("hvd.init(process_sets=[first])\nsecond = hvd.add_process_set([1])")
        assert lab.run("1 / rank\nhvd.join()").error == "ZeroDivisionError"
        lab.ok("mine = torch.tensor([rank + 1.0])\nassert hvd.allreduce(mine) == 1.5")
        lab.ok("assert hvd.allreduce(mine, process_set=[first, second][rank]) == mine")
