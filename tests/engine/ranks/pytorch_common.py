"""A small model, each rank's data, and the comparison with one process."""

import functools
import os

import horovod.torch as hvd
import torch
from horovod.torch import _library, _plan
from torch import nn

if "EVERY_MODEL_IS_LARGE" in os.environ:
    _plan.SMALL_MODEL = 0
    _plan.ROOM_IN_A_LARGE_MODEL = 256  # one gradient of Model
    _plan.BUCKET_BYTES = 90  # about two more

# In make test-gpu, the ranks share one GPU. NCCL allows that if it takes them for different hosts.
ON_A_GPU = "CASES_ON_A_GPU" in os.environ
if ON_A_GPU:
    os.environ["NCCL_HOSTID"] = os.environ["HOROVOD_RANK"]
    torch.set_default_device("cuda")
if "AS_IF_BUILT_FOR_CPUS" in os.environ:
    _library.is_built_for_gpus = lambda: False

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
    batch = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    return batch.cuda() if ON_A_GPU else batch


def join():
    return hvd.join(0 if ON_A_GPU else -1)


@functools.cache
def first_and_last():
    """A process set that leaves out a rank, if there are three. All ranks must call this."""
    return hvd.add_process_set([0, SIZE - 1]) if SIZE > 2 else hvd.global_process_set


def plain_loss(model, rank, step):
    return (model(batch_of(rank, step)) - 1).square().mean()


def skipping(model, rank, step):
    """In the last of three steps, no rank uses the extra layer."""
    return (model(batch_of(rank, step), with_extra=rank == step < 2) - 1).square().mean()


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
