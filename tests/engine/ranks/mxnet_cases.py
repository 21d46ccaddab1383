"""MXNet's optimizers take the step of one process, or say that they do not."""

import pickle

import horovod.mxnet as hvd
import mxnet as mx
import pytest

from tests.engine.ranks.objects import *  # noqa: F403

hvd.init()
MEAN = (1 + hvd.size()) / 2  # of the gradients 1, 2, ...


@pytest.fixture
def horovod():
    return hvd


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_sum_of_bytes(dtype):
    """PyTorch, in which the other types are tested, has no allreduce for these."""
    numbers = mx.nd.arange(1_500_000) % 11
    total = hvd.allreduce((numbers * (hvd.rank() + 1)).astype(dtype), op=hvd.Sum, name=dtype)
    assert (total.asnumpy() == numbers.asnumpy() * MEAN * hvd.size()).all()


def sgd():
    return mx.optimizer.SGD(learning_rate=1)


def wrapped_twice():
    return hvd.DistributedOptimizer(hvd.DistributedOptimizer(sgd()))


def unpickled():
    return pickle.loads(pickle.dumps(hvd.DistributedOptimizer(sgd())))


@pytest.mark.parametrize("make", [wrapped_twice, unpickled])
def test_a_wrapped_optimizer_takes_the_mean_step(make):
    weight = mx.nd.zeros(1)
    make().update(0, weight, mx.nd.array([1 + hvd.rank()]), None)
    assert weight.asscalar() == pytest.approx(-MEAN)


def step_of_a_trainer(optimizer, gradient, **options):
    weights = [mx.gluon.Parameter(name, shape=1, init="zeros") for name in "ba"]
    for weight in weights:
        weight.initialize()
    trainer = hvd.DistributedTrainer(weights, optimizer, **options)
    with mx.autograd.record():
        loss = gradient * (weights[0].data() + weights[1].data())
    loss.backward()
    trainer.step(1)
    return -weights[0].data().asscalar()


def test_a_trainer_takes_a_wrapped_optimizer():
    assert step_of_a_trainer(hvd.DistributedOptimizer(sgd()), 1 + hvd.rank()) == pytest.approx(MEAN)


@pytest.mark.parametrize("num_groups", [0, 1])
def test_fp16_compression_does_not_overflow(num_groups):
    step = step_of_a_trainer(sgd(), 60_000, compression=hvd.Compression.fp16, num_groups=num_groups)
    assert step == pytest.approx(60_000, rel=2e-3)


def fit_a_module(set_beforehand=None, **options):
    symbol = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=1)
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(symbol, name="softmax"))
    batches = mx.io.NDArrayIter(mx.nd.ones((1, 1)), mx.nd.ones(1))
    if set_beforehand:
        module.bind(batches.provide_data, batches.provide_label)
        module.init_params()
        module.init_optimizer(kvstore=None, optimizer=set_beforehand)
    module.fit(batches, eval_metric="mse", num_epoch=1, **options)


@pytest.mark.parametrize("options", [{}, {"optimizer": "adam"}, {"set_beforehand": "sgd"}], ids=str)
def test_module_warns_once_of_an_optimizer_that_is_given_by_name(options, capsys):
    fit_a_module(**options)
    assert capsys.readouterr().err.count("NOTHING IS AVERAGED") == 1


@pytest.mark.parametrize("argument", ["optimizer", "set_beforehand"])
def test_module_does_not_warn_of_a_wrapped_optimizer(argument, capsys):
    fit_a_module(**{argument: hvd.DistributedOptimizer(sgd())})
    assert "NOTHING IS AVERAGED" not in capsys.readouterr().err
