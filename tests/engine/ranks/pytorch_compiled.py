"""torch.compile, around any part of a step, changes no gradient."""

import horovod.torch as hvd
import pytest
import torch

from tests.engine.ranks.pytorch_common import SGD, Model, OneRank, assert_as_one_process, skipping


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_whole_step_is_compiled(compiled_autograd, op):
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5, momentum=0.9), model)

        def take_a_step(losses):
            optimizer.zero_grad()
            for loss in losses:
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        torch.compiler.reset()
        with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
            if isinstance(way, OneRank):
                take_a_step = torch.compile(take_a_step, backend="aot_eager")
            for step in range(3):
                take_a_step([way.loss(model, step), way.loss(model, 5 + step)])

    assert_as_one_process(train, op=op)


def test_compiled_autograd_that_skips_a_layer_averages_in_the_step_or_raises():
    def train(model, way, clip=False):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        loss = way.loss(model, 0, skipping)
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: loss.backward(), backend="eager")()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    torch.compiler.reset()
    assert_as_one_process(train)
    with pytest.raises(RuntimeError, match="changed before they were averaged"):
        train(Model(), OneRank(), clip=True)
