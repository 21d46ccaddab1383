"""A small model, each rank's data, and the comparison with one process."""

import os

import horovod.torch as hvd
import torch
from horovod.torch import _parcel
from torch import nn

if "EVERY_MODEL_IS_LARGE" in os.environ:
    _parcel.MOST_BYTES = 0

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
EVERYONE = range(SIZE)
SGD = torch.optim.SGD


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.extra, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.double()

    def forward(self, batch, with_extra=True):
        hidden = self.body(batch).tanh()
        return self.head(self.extra(hidden) if with_extra else hidden)


def batch_of(rank, step=0, shape=(4, 3)):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def plain_loss(model, rank, step):
    return (model(batch_of(rank, step)) - 1).square().mean()


class OneProcess:
    """It has the data of all ranks."""

    def __init__(self, **options):
        self.divisor = 1 if options.get("op") == hvd.Sum else SIZE

    def wrap(self, optimizer, model=None):
        return optimizer

    def loss(self, model, step=0, of_rank=plain_loss):
        return sum(of_rank(model, rank, step) for rank in EVERYONE) / self.divisor


class OneRank:
    def __init__(self, **options):
        self.options = options

    def wrap(self, optimizer, model=None):
        names = model.named_parameters() if model else None
        return hvd.DistributedOptimizer(optimizer, names, **self.options)

    def loss(self, model, step=0, of_rank=plain_loss):
        return of_rank(model, RANK, step)


def assert_as_one_process(train, make_model=Model, **options):
    """`train(model, way)` runs once with all the data, and once on each rank's."""
    start, expected, model = make_model(), make_model(), make_model()
    train(expected, OneProcess(**options))
    train(model, OneRank(**options))
    assert not all(map(torch.equal, start.parameters(), expected.parameters()))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-11)
    assert_same_on_all_ranks(model)


def assert_same_on_all_ranks(model):
    everyones = hvd.allgather_object([weight.tolist() for weight in model.parameters()])
    assert everyones == [everyones[0]] * SIZE


def take_steps(model, optimizer, way, steps=range(3), of_rank=plain_loss):
    """With clipping, which goes wrong unless backward() has averaged."""
    for step in steps:
        optimizer.zero_grad()
        way.loss(model, step, of_rank).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
