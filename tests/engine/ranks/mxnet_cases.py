"""MXNet's optimizers take the steps of one process that has the whole batch."""

import functools
import pickle

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib.amp import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import Trainer, nn

from tests.engine.ranks.basics import *  # noqa: F403
from tests.engine.ranks.mxnet_common import EVERYONE, RANK, SIZE, all_but_the_first, assert_close
from tests.engine.ranks.objects import *  # noqa: F403

MEAN = (1 + SIZE) / 2  # of the gradients 1, 2, ...
STEPS, BATCH, WORDS = 4, 2, 24
MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.1}


@pytest.fixture
def horovod():
    return hvd


def test_the_objects_of_all_ranks():
    assert hvd.allgather_object({"rank": RANK}) == [{"rank": rank} for rank in EVERYONE]
    assert hvd.broadcast_object(RANK, root_rank=1) == 1


def sgd():
    return mx.optimizer.SGD(learning_rate=1)


def wrapped_twice():
    return hvd.DistributedOptimizer(hvd.DistributedOptimizer(sgd()))


def unpickled():
    return pickle.loads(pickle.dumps(hvd.DistributedOptimizer(sgd())))


def changed_through_the_wrapper():
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=7, rescale_grad=7))
    optimizer.lr = 0.5
    optimizer.rescale_grad = 2
    return optimizer


@pytest.mark.parametrize("make", [wrapped_twice, unpickled, changed_through_the_wrapper])
def test_a_wrapped_optimizer_takes_the_mean_step(make):
    weight = mx.nd.zeros(1)
    make().update(0, weight, mx.nd.array([1 + RANK]), None)
    assert weight.asscalar() == pytest.approx(-MEAN)


def step_of_a_trainer(gradient, **options):
    weights = [mx.gluon.Parameter(name, shape=1, init="zeros") for name in "ba"]
    for weight in weights:
        weight.initialize()
    trainer = hvd.DistributedTrainer(weights, sgd(), **options)
    with mx.autograd.record():
        loss = gradient * (weights[0].data() + weights[1].data())
    loss.backward()
    trainer.step(1)
    return -weights[0].data().asscalar()


@pytest.mark.parametrize("num_groups", [0, 1])
def test_fp16_compression_does_not_overflow(num_groups):
    step = step_of_a_trainer(60_000, compression=hvd.Compression.fp16, num_groups=num_groups)
    assert step == pytest.approx(60_000, rel=2e-3)


def test_a_rank_outside_the_process_set_trains_alone():
    step = step_of_a_trainer(1 + RANK, process_set=all_but_the_first())
    assert step == pytest.approx(MEAN + 0.5 if RANK else 1)


# ---- Gluon ----


def samples(step, rank):
    """Words, and their labels."""
    generator = np.random.default_rng([step, rank])
    return generator.integers(WORDS, size=BATCH), generator.normal(size=(BATCH, 1))


def seeded(name, shape):
    return mx.nd.array(np.random.default_rng(list(name.encode())).normal(size=shape))


class Model(nn.Block):
    def __init__(self, embedding, devices):
        super().__init__(prefix="")
        self.table = embedding(WORDS, 3, prefix="table_")
        self.heads = nn.Sequential()
        self.heads.add(*(nn.Dense(1, in_units=3, prefix=f"head{k}_") for k in range(2)))
        self.initialize(ctx=devices)
        for name, param in self.collect_params().items():
            param.set_data(seeded(name, param.shape).tostype(param._stype))

    def loss(self, step, ranks, heads=lambda step, rank: (0, 1), device=None):
        """The sum over the samples of those ranks."""
        losses = []
        for rank in ranks:
            words, labels = (mx.nd.array(each, device) for each in samples(step, rank))
            features = self.table(words)
            output = sum(self.heads[k](features) for k in heads(step, rank))
            losses.append(((output - labels) ** 2).sum() / 10)
        return sum(losses)

    def gradients(self):
        return [param.grad() for param in self.collect_params().values()]


def backward(model, step, ranks, factor=1, **options):
    with mx.autograd.record():
        loss = model.loss(step, ranks, **options) * factor
    loss.backward()


def plain(model, trainer, step, ranks):
    backward(model, step, ranks)
    trainer.step(BATCH * len(ranks))


def reduced_twice(model, trainer, step, ranks):
    backward(model, step, ranks)
    trainer.allreduce_grads()
    trainer.step(BATCH * len(ranks))


def only_updated(model, trainer, step, ranks):
    backward(model, step, ranks)
    trainer.update(BATCH * len(ranks))


def clipped_by_hand(model, trainer, step, ranks):
    backward(model, step, ranks, 1 / (BATCH * len(ranks)))
    trainer.allreduce_grads()
    for gradient in model.gradients():
        gradient.clip(-0.05, 0.05, out=gradient)
    trainer.update(1)


def clipped_before_the_step(model, trainer, step, ranks):
    backward(model, step, ranks)
    mx.gluon.utils.clip_global_norm(model.gradients(), 0.1 * BATCH * len(ranks))
    trainer.step(BATCH * len(ranks))


def measured_on_one_rank(model, trainer, step, ranks):
    backward(model, step, ranks)
    if 0 in ranks:
        assert mx.gluon.utils.clip_global_norm(model.gradients(), 1e9) > 0
    trainer.step(BATCH * len(ranks))


def clipped_after_a_skipped_update(model, trainer, step, ranks):
    backward(model, STEPS + step, ranks)
    trainer.allreduce_grads()
    clipped_before_the_step(model, trainer, step, ranks)


def accumulated(model, trainer, step, ranks):
    """The second step also has the gradients of the first, and the fourth those of the third."""
    if step == 0:
        model.collect_params().setattr("grad_req", "add")
    if step == 2:
        model.collect_params().zero_grad()
    backward(model, step, ranks)
    trainer.allreduce_grads()
    backward(model, STEPS + step, ranks)
    trainer.step(2 * BATCH * len(ranks))


def with_unused_layers(model, trainer, step, ranks):
    """In steps 1 and 3 the ranks use different heads. In step 2, none uses the second."""
    backward(model, step, ranks, heads=lambda step, rank: [step * rank % 2] if step else (0, 1))
    trainer.step(BATCH * len(ranks), ignore_stale_grad=True)


def with_loss_scaling(model, trainer, step, ranks, unscale=False):
    """Rank 1 overflows in step 1."""
    if step == 0:  # what amp.init_trainer does. amp.init would change MXNet for all other cases
        trainer._amp_loss_scaler = LossScaler()
        trainer._amp_original_scale = trainer._scale
    factor = np.inf if step == 1 and 1 in ranks else 1
    with mx.autograd.record(), amp.scale_loss(model.loss(step, ranks) * factor, trainer) as loss:
        loss.backward()
    if unscale:
        amp.unscale(trainer)
    trainer.step(BATCH * len(ranks))


def unscaled_before_the_step(*arguments):
    with_loss_scaling(*arguments, unscale=True)


def whole_batch_at_once(model, trainer, step, ranks):
    """MXNet has no sparse gradient for a table that is looked up twice."""
    words, labels = (np.concatenate(each) for each in zip(*(samples(step, r) for r in ranks)))
    with mx.autograd.record():
        features = model.table(mx.nd.array(words))
        loss = (sum(head(features) for head in model.heads) - mx.nd.array(labels)) ** 2 / 10
    loss.backward()
    trainer.step(len(words))


def frozen_later(model, trainer, step, ranks):
    model.table.weight.grad_req = "null" if step == 1 else "write"
    whole_batch_at_once(model, trainer, step, ranks)


LOOPS = [
    plain,
    reduced_twice,
    only_updated,
    clipped_by_hand,
    clipped_before_the_step,
    measured_on_one_rank,
    clipped_after_a_skipped_update,
    accumulated,
    with_unused_layers,
    with_loss_scaling,
    unscaled_before_the_step,
    frozen_later,
]
TRAINERS = {
    "distributed": hvd.DistributedTrainer,
    "in groups": functools.partial(hvd.DistributedTrainer, num_groups=2, prefix="groups"),
    "predivided": functools.partial(hvd.DistributedTrainer, gradient_predivide_factor=4),
    "around a wrapper": lambda params, inner: Trainer(params, hvd.DistributedOptimizer(inner)),
    "both": lambda params, inner: hvd.DistributedTrainer(params, hvd.DistributedOptimizer(inner)),
}
every_trainer = pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)


def trained(make, loop, ranks, embedding=nn.Embedding, optimizer="sgd", devices=None):
    model = Model(embedding, devices)
    options = MOMENTUM if optimizer == "sgd" else {"learning_rate": 0.1}
    trainer = make(model.collect_params(), mx.optimizer.create(optimizer, **options))
    model.heads[1].weight.lr_mult = 0.5
    for step in range(STEPS):
        loop(model, trainer, step, ranks)
    return weights_of(model)


def weights_of(model):
    weights = [param._reduce().asnumpy().ravel() for param in model.collect_params().values()]
    return np.concatenate(weights)


@every_trainer
@pytest.mark.parametrize("loop", LOOPS)
def test_a_trainer_equals_one_process(make, loop):
    assert_close(trained(make, loop, [RANK]), trained(Trainer, loop, EVERYONE))


SPARSE = {
    "gradient": functools.partial(nn.Embedding, sparse_grad=True),
    "weight": mx.gluon.contrib.nn.SparseEmbedding,
}


@every_trainer
@pytest.mark.parametrize("embedding", SPARSE.values(), ids=SPARSE)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_sparse_embedding_equals_one_process(make, embedding, optimizer):
    """Both optimizers update lazily, so a row too many in the gradient would show."""
    expected = trained(Trainer, whole_batch_at_once, EVERYONE, embedding, optimizer)
    assert_close(trained(make, whole_batch_at_once, [RANK], embedding, optimizer), expected)


def test_a_sparse_embedding_that_one_rank_skips():
    table = nn.Embedding(SIZE, 1, sparse_grad=True, weight_initializer="zeros")
    table.initialize()
    trainer = hvd.DistributedTrainer(table.collect_params(), sgd())
    for user in EVERYONE:
        if user == RANK:
            with mx.autograd.record():
                loss = table(mx.nd.array([user])) * SIZE * (1 + user)
            loss.backward()
        trainer.step(1, ignore_stale_grad=True)
    assert_close(table.weight.data().reshape(-1), [-1 - user for user in EVERYONE])


def test_a_rank_may_have_several_devices():
    devices = [mx.cpu(0), mx.cpu(1)]

    def on_each_device(model, trainer, step, ranks):
        for device in devices:
            backward(model, step + STEPS * device.device_id, ranks, device=device)
        trainer.step(2 * BATCH * len(ranks))

    actual = trained(hvd.DistributedTrainer, on_each_device, [RANK], devices=devices)
    assert_close(actual, trained(Trainer, on_each_device, EVERYONE, devices=devices))


@every_trainer
def test_two_trainers_with_the_same_names(make):
    def train_two(make, ranks):
        models = [Model(nn.Embedding, None) for _ in range(2)]
        trainers = [make(model.collect_params(), sgd()) for model in models]
        for step in range(STEPS):
            for number, model in enumerate(models):
                backward(model, step + number, ranks, 0.1)
            for trainer in trainers:
                trainer.step(BATCH * len(ranks))
        return np.stack([weights_of(model) for model in models])

    assert_close(train_two(make, [RANK]), train_two(Trainer, EVERYONE))


@every_trainer
def test_a_trainer_goes_on_from_its_saved_states(make, tmp_path):
    def saved_and_loaded(model, trainer, step, ranks):
        plain(model, trainer, step, ranks)
        trainer.save_states(str(tmp_path / "states"))
        trainer.load_states(str(tmp_path / "states"))

    assert_close(trained(make, saved_and_loaded, [RANK]), trained(Trainer, plain, EVERYONE))


# ---- Module ----


def fitted(ranks, optimizer, storage="dense", kvstore=None):
    sparse = {"stype": "row_sparse"} if storage == "sparse weight" else {}
    table = mx.sym.Variable("table_weight", **sparse)
    options = {"input_dim": WORDS, "output_dim": 3, "sparse_grad": storage != "dense"}
    features = mx.sym.Embedding(mx.sym.Variable("data"), table, **options)
    head = mx.sym.FullyConnected(features, num_hidden=1, name="head")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(head, name="softmax"))
    everything = [samples(step, rank) for step in range(STEPS) for rank in ranks]
    words, labels = (np.concatenate(each) for each in zip(*everything))
    shapes = {"table_weight": (WORDS, 3), "head_weight": (1, 3), "head_bias": 1}
    start = {name: seeded(name, shape) for name, shape in shapes.items()}
    start["table_weight"] = start["table_weight"].tostype(sparse.get("stype", "default"))
    module.fit(
        mx.io.NDArrayIter(words, labels, BATCH * len(ranks)),
        eval_metric="mse",
        num_epoch=1,
        arg_params=start,
        kvstore=mx.kv.create(kvstore) if kvstore else "local",
        optimizer=optimizer,
        optimizer_params=MOMENTUM,
    )
    weights, _ = module.get_params()
    return np.concatenate([weights[name].asnumpy().ravel() for name in shapes])


def for_a_batch_of(ranks, **options):
    return mx.optimizer.SGD(rescale_grad=1 / (BATCH * len(ranks)), **MOMENTUM, **options)


STORAGES = [("dense", None), ("dense", "local"), ("sparse gradient", None)]
STORAGES += [("sparse weight", "local")]
every_storage = pytest.mark.parametrize(("storage", "kvstore"), STORAGES)


@every_storage
@pytest.mark.parametrize("num_groups", [0, 1])
def test_a_module_equals_one_process(storage, kvstore, num_groups):
    optimizer = hvd.DistributedOptimizer(for_a_batch_of([RANK]), num_groups=num_groups)
    expected = fitted(EVERYONE, for_a_batch_of(EVERYONE), storage, kvstore)
    assert_close(fitted([RANK], optimizer, storage, kvstore), expected)


@every_storage
def test_a_module_averages_with_an_optimizer_that_is_given_by_name(storage, kvstore):
    """One that Module creates knows the weights' names, and does not decay a bias."""
    names = dict(enumerate(["table_weight", "head_weight", "head_bias"]))
    expected = fitted(EVERYONE, for_a_batch_of(EVERYONE, param_idx2name=names), storage, kvstore)
    assert_close(fitted([RANK], "sgd", storage, kvstore), expected)


def test_the_names_that_a_module_gives_reach_the_optimizer_inside():
    def with_a_slow_head(optimizer):
        optimizer.set_lr_mult({"head_weight": 0.1})
        return optimizer

    actual = fitted([RANK], with_a_slow_head(hvd.DistributedOptimizer(for_a_batch_of([RANK]))))
    assert_close(actual, fitted(EVERYONE, with_a_slow_head(for_a_batch_of(EVERYONE))))
