"""Reptile: each rank adapts a copy of the model to a task, and the ranks average the outcome."""

import copy

import horovod.torch as hvd
import torch

hvd.init()
torch.manual_seed(hvd.rank())
model = torch.nn.Linear(4, 1)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
outer = torch.optim.SGD(model.parameters(), lr=0.1 * hvd.size())
for _task in range(8):
    slopes = torch.randn(4, 1)
    learner = copy.deepcopy(model)
    inner = torch.optim.SGD(learner.parameters(), lr=0.05)
    for _step in range(3):
        inputs = torch.randn(8, 4)
        inner.zero_grad()
        (learner(inputs) - inputs @ slopes).square().mean().backward()
        inner.step()
    for weight, adapted in zip(model.parameters(), learner.parameters()):
        weight.grad = hvd.allreduce(weight.data - adapted.data)
    outer.step()
