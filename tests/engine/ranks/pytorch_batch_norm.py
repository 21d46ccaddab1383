"""SyncBatchNorm, in every mode, equals BatchNorm on the batches of all ranks."""

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from tests.engine.ranks.pytorch_common import EVERYONE, RANK, SIZE, batch_of, join

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
CHANGES = {
    "as made": lambda layer: layer,
    "statistics frozen": lambda layer: setattr(layer, "track_running_stats", False),
    "statistics removed": lambda layer: vars(layer)["_buffers"].update(
        running_mean=None, running_var=None
    ),
    "weights frozen": lambda layer: layer.requires_grad_(False),
}
SHAPES = {nn.BatchNorm1d: (), nn.BatchNorm2d: (2, 2), nn.BatchNorm3d: (1, 2, 1)}
each_kind = pytest.mark.parametrize("kind", [hvd.SyncBatchNorm, nn.SyncBatchNorm])


def output_and_gradients(layer, batch, slope):
    """The output, its gradient for the batch, and the gradients of a penalty on that one."""
    batch = batch.clone().requires_grad_()
    output = layer(batch)
    loss = (output.tanh() * slope).sum()
    (first,) = torch.autograd.grad(loss, batch, create_graph=True)
    (loss + first.square().sum()).backward()
    return output.detach(), first.detach(), batch.grad


@each_kind
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_mode(options, change, kind):
    ours = kind(3, **options).double()
    for step, (plain_kind, shape) in enumerate(SHAPES.items()):
        plain = plain_kind(3, **options).double()
        for layer in (ours, plain):
            CHANGES[change](layer)
        plain.load_state_dict(ours.state_dict(), strict=False)
        ours.zero_grad()
        # In the first step, rank 0 has no sample.
        sizes = [3 * rank + step for rank in EVERYONE]
        batches = [100 + batch_of(rank, step, (sizes[rank], 3, *shape)) for rank in EVERYONE]
        slopes = [batch_of(rank, 5, batch.shape) for rank, batch in enumerate(batches)]

        got = output_and_gradients(ours.train(), batches[RANK], slopes[RANK])
        expected = output_and_gradients(plain, torch.cat(batches), torch.cat(slopes))
        torch.testing.assert_close(got, [each.split(sizes)[RANK] for each in expected])
        for weight, its_twin in zip(ours.parameters(), plain.parameters()):
            if weight.requires_grad:
                torch.testing.assert_close(hvd.allreduce(weight.grad, op=hvd.Sum), its_twin.grad)
        for name in ("running_mean", "running_var"):
            torch.testing.assert_close(getattr(ours, name), getattr(plain, name))

        if RANK == 1:  # which validates alone
            got = output_and_gradients(ours.eval(), batches[1], slopes[1])
            torch.testing.assert_close(
                got, output_and_gradients(plain.eval(), batches[1], slopes[1])
            )


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_batch_in_half_precision(dtype, kind):
    batches = [(300 + 50 * batch_of(rank, shape=(4, 3))).to(dtype) for rank in EVERYONE]
    expected = nn.BatchNorm1d(3)(torch.cat(batches).float()).chunk(SIZE)[RANK]
    torch.testing.assert_close(kind(3)(batches[RANK]), expected.to(dtype))


def test_a_rank_that_has_joined_adds_no_sample():
    batches = [batch_of(rank) for rank in range(1, SIZE)]
    if RANK:
        got = output_and_gradients(hvd.SyncBatchNorm(3).double(), batches[RANK - 1], 1)
        expected = output_and_gradients(nn.BatchNorm1d(3).double(), torch.cat(batches), 1)
        torch.testing.assert_close(got, [each.chunk(SIZE - 1)[RANK - 1] for each in expected])
    join()


def test_one_sample_in_all_is_refused_and_none_changes_no_statistics():
    layer = hvd.SyncBatchNorm(3)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(int(RANK == 0), 3))
    assert layer(torch.ones(0, 3)).shape == (0, 3)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.skipif(
    not hasattr(getattr(torch, "jit", None), "script"), reason="this PyTorch has no TorchScript"
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_can_be_scripted_for_inference():
    batch = batch_of(RANK).float()
    scripted = torch.jit.script(hvd.SyncBatchNorm(3).eval())
    torch.testing.assert_close(scripted(batch), nn.BatchNorm1d(3).eval()(batch))
