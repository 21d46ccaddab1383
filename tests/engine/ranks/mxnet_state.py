"""MXNet's broadcasts miss no state, and Gluon's SyncBatchNorm equals BatchNorm in one process."""

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import SparseEmbedding, SyncBatchNorm

from tests.engine.ranks.mxnet_common import EVERYONE, RANK, SIZE, array, assert_close

ROOT = SIZE - 1
IMAGES = mx.nd.ones((1, 16, 4, 4))


class Filled(mx.init.Initializer):
    """Sets everything to the rank, running statistics included."""

    def __call__(self, _description, values):
        values[:] = RANK


class Shift(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.constant = self.params.get_constant("constant", [float(RANK)])

    def hybrid_forward(self, functions, x, constant):
        return functions.broadcast_add(x, constant)


def network():
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(16, 3), nn.BatchNorm(), nn.Dense(2), Shift())
    return net


def assert_all_are_the_roots(net):
    for param in net.collect_params().values():
        for values in param.list_data():
            assert (values.asnumpy() == ROOT).all(), param.name


@pytest.mark.parametrize("is_hybrid", [False, True])
@pytest.mark.parametrize("early_ranks", [[], [ROOT], EVERYONE], ids=str)
def test_a_gluon_model_arrives_whole(early_ranks, is_hybrid):
    """A forward pass ends the deferred initialization, and changes the weights' memory layout."""
    net = network()
    net.initialize(Filled())
    net.hybridize(is_hybrid)
    if RANK in early_ranks:
        net(IMAGES).wait_to_read()
    hvd.broadcast_parameters(net.collect_params(), root_rank=ROOT)
    net(IMAGES).wait_to_read()
    assert_all_are_the_roots(net)


def test_a_deferred_broadcast_reaches_every_device_and_happens_once():
    net = network()
    net.initialize(Filled(), [mx.cpu(0), mx.cpu(1)])
    hvd.broadcast_parameters(net.collect_params(), root_rank=ROOT, prefix="devices")
    net(IMAGES)
    assert_all_are_the_roots(net)
    net[2].weight.set_data(mx.nd.full(net[2].weight.shape, RANK))
    net.collect_params().reset_ctx(mx.cpu(0))
    assert (net[2].weight.data().asnumpy() == RANK).all()


def test_two_models_with_the_same_names():
    models = [{"weight": mx.nd.full(2, RANK + 10 * number)} for number in range(8)]
    for model in models:
        hvd.broadcast_parameters(model, root_rank=ROOT)
    assert_close([model["weight"][0].asscalar() for model in models], ROOT + 10 * np.arange(8))


@pytest.mark.parametrize("is_in_use", [False, True])
def test_sparse_weights_arrive_whole(is_in_use):
    tables = nn.Sequential()
    tables.add(*(SparseEmbedding(3, 1, prefix=f"table{k}_") for k in range(2)))
    tables.initialize()
    params = tables.collect_params()
    for param in params.values():
        param.set_data(mx.nd.full((3, 1), RANK + 1).tostype("row_sparse"))
    trainer = hvd.DistributedTrainer(params, "sgd")
    if is_in_use:
        for table in tables:
            table(mx.nd.array([1]))  # the parameter now holds only this row
    hvd.broadcast_parameters(params, root_rank=ROOT)
    for table in tables:
        assert_close(table(mx.nd.arange(3)), np.full((3, 1), ROOT + 1))
    assert table.weight._trainer is trainer


def module_of(layer):
    module = mx.mod.Module(layer(mx.sym.Variable("data"), name="norm"), label_names=[])
    module.bind([("data", (1, 2))])
    module.init_params(Filled())
    return module


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_module_computes_with_what_was_broadcast(is_merged):
    module = module_of(mx.sym.BatchNorm)
    weights, statistics = module.get_params()
    hvd.broadcast_parameters(weights | statistics if is_merged else (weights, statistics), ROOT)
    module.forward(mx.io.DataBatch([mx.nd.full((1, 2), ROOT)]), is_train=False)
    assert_close(module.get_outputs()[0], [[ROOT, ROOT]])  # the data is the mean, so this is beta


def test_a_module_refuses_sync_batch_norm():
    module = module_of(lambda data, name: mx.sym.contrib.SyncBatchNorm(data, name=name, key=name))
    with pytest.raises(NotImplementedError, match="norm is a SyncBatchNorm"):
        module.init_optimizer(optimizer=hvd.DistributedOptimizer(mx.optimizer.SGD()))


def batches(step, tail):
    """Each rank's inputs and loss weights. The batches differ in size."""
    generator = np.random.default_rng(step)
    shapes = [(2, 2 + rank, 3, *tail) for rank in EVERYONE]
    return [generator.normal(5, 2, shape).astype("float32") for shape in shapes]


def one_pass(layer, batch, is_training):
    data, weights = map(array, batch)
    data.attach_grad()
    with mx.autograd.record(train_mode=is_training):
        output = layer(data)
        loss = output * weights
    loss.backward(train_mode=is_training)
    return output.asnumpy(), data.grad.asnumpy()


OPTIONS = [{}, {"scale": False}, {"center": False}, {"use_global_stats": True}]
OPTIONS += [{"momentum": 0.5, "epsilon": 0.1, "gamma_initializer": mx.init.Constant(3)}]
HYBRID = [{"active": False}, {}, {"static_alloc": True, "static_shape": True}]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
@pytest.mark.parametrize("hybrid", HYBRID, ids=str)
@pytest.mark.parametrize("tail", [(), (2, 2)], ids=str)
def test_sync_batch_norm_equals_batch_norm(options, hybrid, tail):
    layer = SyncBatchNorm(num_devices=1, prefix="norm_", **options)
    reference = nn.BatchNorm(**options)
    for each in (layer, reference):
        each.initialize()
    layer.hybridize(**hybrid)
    for step, is_training in enumerate([True, True, False]):
        parts = batches(step, tail)
        ends = np.cumsum([part.shape[1] for part in parts])[:-1]
        expected = one_pass(reference, np.concatenate(parts, axis=1), is_training)
        for actual, whole in zip(one_pass(layer, parts[RANK], is_training), expected):
            assert_close(actual, np.split(whole, ends)[RANK], 1e-4)
        for ours, theirs in zip(layer.params.values(), reference.params.values()):
            assert_close(ours.data(), theirs.data().asnumpy(), 1e-4)
            if ours.grad_req != "null":
                assert_close(hvd.allreduce(ours.grad(), op=hvd.Sum), theirs.grad().asnumpy(), 1e-4)
    if RANK == 0:  # one rank may validate alone
        data = array(parts[0][0])
        assert_close(layer(data), reference(data).asnumpy(), 1e-4)
