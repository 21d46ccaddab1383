"""Gradients are averaged when backward() returns, whatever each rank's passes reach."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import horovod.torch as hvd
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.ranks.pytorch_common import (
    EVERYONE,
    RANK,
    SGD,
    SIZE,
    Model,
    OneProcess,
    OneRank,
    assert_as_one_process,
    assert_same_on_all_ranks,
    batch_of,
    first_and_last,
    join,
    plain_loss,
    skipping,
    take_steps,
)

pytestmark = pytest.mark.filterwarnings(
    "error",
    "ignore:`torch.cpu.amp.autocast",  # PyTorch 2.4's own checkpoint() calls it
    "ignore:Sparse invariant checks",  # PyTorch 2.11 says so even with check_invariants=False
)
OPTIONS = [{}, {"groups": 2}, {"op": hvd.Sum}, {"gradient_predivide_factor": 2.0}]
each_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


def checkpointed(model, rank, step):
    hidden = batch_of(rank, step).requires_grad_()
    for layer in [model.body, model.extra, *[model.body] * rank]:
        hidden = checkpoint(layer, hidden, use_reentrant=True)
    return (checkpoint(model.head, hidden, use_reentrant=True) - 1).square().mean()


@each_option
@pytest.mark.parametrize("of_rank", [plain_loss, skipping, checkpointed])
def test_clipping_sees_the_average(of_rank, options):
    def train(model, way):
        optimizer = SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.1)
        take_steps(model, way.wrap(optimizer, model), way, of_rank=of_rank)

    assert_as_one_process(train, **options)


def test_it_waits_for_a_rank_that_is_merely_slow():
    def slow(model, rank, step):
        time.sleep(0.3 * (rank == step))
        return plain_loss(model, rank, step)

    assert_as_one_process(
        lambda model, way: take_steps(model, way.wrap(SGD(model.parameters(), 1)), way, [0], slow)
    )


@each_option
@pytest.mark.parametrize("passes_per_step", [1, 2])
def test_any_passes_before_the_step(passes_per_step, options):
    """Each rank runs up to three passes, over layers that it draws by lot, or runs none."""

    def losses(model, rank, step):
        draw = random.Random(f"{rank} {step}")
        for _ in range(draw.randint(0, 3)):
            layers = draw.sample([model.body, model.extra, model.head], draw.randint(1, 2))
            yield sum(layer(batch_of(rank, step)).tanh().mean() for layer in layers)

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.1, momentum=0.5), model)
        for step in range(12):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            if isinstance(way, OneProcess):
                mine = [x / way.divisor for rank in EVERYONE for x in losses(model, rank, step)]
            else:
                mine = losses(model, RANK, step)
            for loss in mine:
                loss.backward()
            if step % 3 == 0:  # ranks that are still in backward() must give way to this
                assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == SIZE
            optimizer.step()

    assert_as_one_process(train, backward_passes_per_step=passes_per_step, **options)


@each_option
@pytest.mark.parametrize("passes_per_step", [1, 3])
def test_accumulation(passes_per_step, options):
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        for step in range(2):
            model.zero_grad(set_to_none=False)
            for part in range(3):
                way.loss(model, 3 * step + part).backward()
            nn.utils.clip_grad_value_(model.parameters(), 2)
            optimizer.step()

    assert_as_one_process(train, backward_passes_per_step=passes_per_step, **options)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes_per_step", [1, 2])
def test_synchronize_and_skip_synchronize_exchange_once(passes_per_step, op):
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        if isinstance(way, OneProcess):
            return take_steps(model, optimizer, way)
        for step in range(3):
            optimizer.zero_grad()
            way.loss(model, step).backward()
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()

    assert_as_one_process(train, backward_passes_per_step=passes_per_step, op=op)


def test_a_scaler_skips_on_all_ranks_for_an_overflow_on_one():
    def overflowing(model, rank, step):
        return plain_loss(model, rank, step) * (float("inf") if rank == step == 1 else 1)

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.1), model)
        scaler = torch.amp.GradScaler(model.head.weight.device.type, init_scale=8)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(way.loss(model, step, overflowing)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4

    assert_as_one_process(train)


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: SGD(weights, 0.1),
        lambda weights: torch.optim.LBFGS(weights, max_iter=3, line_search_fn="strong_wolfe"),
    ],
)
def test_a_closure(make):
    def train(model, way):
        optimizer = way.wrap(make(model.parameters()), model)

        def closure():
            optimizer.zero_grad()
            loss = way.loss(model)
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)

    assert_as_one_process(train)


def test_a_gan_whose_models_have_the_same_names():
    def fooled(models, rank, step):
        return models[1](models[0](batch_of(rank, step)).expand(4, 3)).mean()

    def train(models, way):
        generator, critic = (way.wrap(SGD(each.parameters(), 0.1), each) for each in models)
        for step in range(2):
            critic.zero_grad()
            way.loss(models[1], step).backward()
            (-way.loss(models, step, fooled)).backward()
            critic.step()
            generator.zero_grad()
            way.loss(models, step, fooled).backward()
            generator.step()

    assert_as_one_process(train, lambda: nn.ModuleList([Model(), Model()]))


def test_ranks_whose_passes_reach_different_optimizers():
    def one_layer(model, rank, step):
        return (model.body if rank else model.extra)(batch_of(rank, step)).square().mean()

    def train(model, way):
        layers = model.body, model.extra
        optimizers = [way.wrap(SGD(layer.parameters(), 0.1), model) for layer in layers]
        for step in range(2):
            model.zero_grad()
            way.loss(model, step, one_layer).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert_as_one_process(train)


def test_a_pass_on_one_rank_while_the_others_wait_is_its_own():
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        if RANK == 0:
            alone = Model()
            for each in (model, alone):
                plain_loss(each, 0, 9).backward()
            assert torch.equal(model.body.weight.grad, alone.body.weight.grad)
        hvd.barrier()
        take_steps(model, optimizer, way)

    assert_as_one_process(train)


def test_ranks_that_fall_out_of_step_all_raise():
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), model.named_parameters())
    plain_loss(model, RANK, 0).backward()
    if RANK:
        optimizer.step()
    with pytest.raises(RuntimeError, match="out of step"):
        plain_loss(model, RANK, 1).backward()


@pytest.mark.parametrize("options", [{}, {"groups": 1}, {"sparse_as_dense": True}], ids=str)
@pytest.mark.parametrize("kind", [SGD, torch.optim.SparseAdam])
def test_sparse_gradients_of_different_rows_or_of_none(kind, options):
    def make_table():
        torch.manual_seed(0)
        return nn.Embedding(9, 2, sparse=True).double()

    def looked_up(table, rank, step):
        if rank == step:
            return torch.zeros((), dtype=torch.float64, requires_grad=True)
        return table(torch.tensor([step, 4 + rank, 4 + rank][: 2 + rank])).square().sum()

    def train(table, way):
        optimizer = way.wrap(kind(table.parameters(), 0.1), table)
        for step in range(4):
            optimizer.zero_grad()
            way.loss(table, step, looked_up).backward()
            optimizer.step()

    assert_as_one_process(train, make_table, **options)


def test_a_sparse_gradient_that_is_sent_dense_and_compressed():
    table = nn.Embedding(SIZE, 1, sparse=True)
    options = {"sparse_as_dense": True, "compression": hvd.Compression.fp16}
    optimizer = hvd.DistributedOptimizer(SGD(table.parameters(), 1), **options)
    (SIZE * table(torch.tensor(RANK))).backward()
    assert table.weight.grad.to_dense().tolist() == [[1]] * SIZE
    optimizer.step()


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_two_gradients_in_the_same_memory(op, compression):
    """Autograd gives both terms of a sum the same numbers, and here only on rank 0."""
    first, second = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
    optimizer = hvd.DistributedOptimizer(SGD([first, second], 1), op=op, compression=compression)
    other_term = second.view(2, 2) * 2 if RANK else second.view(2, 2)
    ((first.view(2, 2) + other_term) * torch.ones(2, 2)).sum().backward()
    optimizer.step()
    divisor = SIZE if op == hvd.Average else 1
    rel = 1e-3 if compression is hvd.Compression.fp16 else 1e-6
    assert first.tolist() == pytest.approx([-SIZE / divisor] * 4, rel)
    assert second.tolist() == pytest.approx([-(2 * SIZE - 1) / divisor] * 4, rel)


def test_fp16_compression_where_only_the_mean_fits():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1), compression=hvd.Compression.fp16)
    (weight * (30_000 if RANK else 90_000)).backward()
    optimizer.step()
    assert -weight.item() == pytest.approx(30_000 + 60_000 / SIZE, rel=1e-3)


@pytest.mark.parametrize("groups", [None, 1])
def test_ranks_join_one_by_one_and_train_together_again(groups):
    def while_it_has_data(model, rank, step):
        return plain_loss(model, rank, step) * (step <= rank)

    model, expected = Model(), Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.5), groups=groups)
    plain = SGD(expected.parameters(), 0.5)
    for _ in range(2):
        for step in EVERYONE:
            plain.zero_grad()
            OneProcess().loss(expected, step, while_it_has_data).backward()
            plain.step()
            if step <= RANK:
                optimizer.zero_grad()
                plain_loss(model, RANK, step).backward()
                optimizer.step()
        join()
        hvd.broadcast_parameters(model.parameters(), SIZE - 1)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_process_set_averages_by_itself():
    members = [0, SIZE - 1]
    process_set = first_and_last()
    model, expected = Model(), Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 1), process_set=process_set)
    plain_loss(model, RANK, 0).backward()
    sharing = members if RANK in members else [RANK]
    (sum(plain_loss(expected, rank, 0) for rank in sharing) / len(sharing)).backward()
    torch.testing.assert_close(model.body.weight.grad, expected.body.weight.grad)
    optimizer.step()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == SIZE  # with no name


def test_the_order_of_the_parameters_may_differ_between_ranks():
    model = Model()
    shuffled = random.Random(RANK).sample(list(model.parameters()), 6)
    optimizer = hvd.DistributedOptimizer(SGD(shuffled, 1), model.named_parameters(), groups=2)
    take_steps(model, optimizer, OneRank())
    assert_same_on_all_ranks(model)


def test_another_threads_wait_is_no_deadlock():
    """Rank 0 is slow, and meanwhile its other thread waits for what the others send last."""

    def slow(model, rank, step):
        time.sleep(0.5 * (rank == 0))
        return plain_loss(model, rank, step)

    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 1))
        with ThreadPoolExecutor() as pool:
            early = pool.submit(hvd.barrier) if RANK == 0 else None
            take_steps(model, optimizer, way, [0], slow)
            early.result() if early else hvd.barrier()

    assert_as_one_process(train)


def test_a_deadlock_is_seen_after_another_thread_has_stopped_waiting():
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 1))
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: (time.sleep(0.1), hvd.allreduce(torch.ones(1), name="aside")))
            if RANK:
                time.sleep(0.4)
                hvd.barrier()
            way.loss(model).backward()
            if not RANK:
                hvd.barrier()
        optimizer.step()

    assert_as_one_process(train)


def test_ranks_that_mix_up_optimizers_of_the_same_names_all_raise():
    models = [Model(), Model()]
    optimizers = [hvd.DistributedOptimizer(SGD(each.parameters(), 1)) for each in models]
    with pytest.raises(RuntimeError, match="Name them apart"):
        plain_loss(models[RANK > 0], RANK, 0).backward()
        optimizers[RANK > 0].step()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="new in PyTorch 2.10")
@each_option
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
def test_gradients_of_another_type_than_their_parameters(dtypes, options):
    weights = [nn.Parameter(torch.zeros(2, dtype=dtypes[0])) for _ in range(2)]
    for weight in weights:
        weight.grad_dtype = dtypes[1]
    optimizer = hvd.DistributedOptimizer(SGD(weights, 1), **options)
    (weights[RANK > 0] * SIZE).sum().backward()
    optimizer.step()
    divisor = 1 if options.get("op") == hvd.Sum else SIZE
    assert [weight.grad.dtype for weight in weights] == [dtypes[1]] * 2
    expected = [SIZE / divisor, SIZE * (SIZE - 1) / divisor]
    assert [weight.grad[0].item() for weight in weights] == pytest.approx(expected)


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def test_parameters_that_were_swapped_are_still_averaged(swapping):
    def train(model, way):
        optimizer = way.wrap(SGD(model.parameters(), 0.5), model)
        for step in range(2):
            model.load_state_dict(model.state_dict())
            take_steps(model, optimizer, way, [step])

    assert_as_one_process(train)


def test_a_pass_that_no_hook_has_seen_after_a_swap_raises_on_all(swapping):
    model = Model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 1))
    if RANK == 0:
        model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="swap_tensors"):
        plain_loss(model, RANK, 0).backward()
        optimizer.step()


def test_an_optimizer_that_one_rank_has_not_yet_collected_is_no_twin():
    if RANK == 0:
        garbage = [hvd.DistributedOptimizer(SGD(Model().parameters(), 1))]
        garbage.append(garbage)
        del garbage
    assert_as_one_process(
        lambda model, way: take_steps(model, way.wrap(SGD(model.parameters(), 1)), way)
    )
