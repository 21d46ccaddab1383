"""The collectives that wait for their result, and have gradients of any order.

A rank gets the gradient of the sum of all ranks' losses, which the optimizer's average turns into
that of their mean. Horovod's allgather and broadcast also divide it by the number of ranks, and
scripts rely on that.

As in _collectives.py, `tensors` is one tensor or a group. The result is always a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from horovod.torch import _collectives, _library
from horovod.torch._collectives import listed
from horovod.torch._library import basics
from horovod.torch._wire import Reduction
from torch import Tensor

Tensors = Sequence[Tensor]
NOT_LINEAR = {basics.Min: torch.amin, basics.Max: torch.amax, basics.Product: torch.prod}


class Collective(torch.autograd.Function):
    """`pull_back` gets the outputs' gradients, and then the inputs if they were to be saved."""

    @staticmethod
    def forward(
        context: Any, handle: Callable[[], int], pull_back: Callable, save: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        context.pull_back, context.has_saved = pull_back, save
        if save:
            context.save_for_backward(*inputs)
        return tuple(listed(_library.finish(handle())))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple:
        # Asking for saved tensors would forbid a second pass, as for a group's next output.
        inputs = context.saved_tensors if context.has_saved else ()
        return None, None, None, *context.pull_back(gradients, *inputs)


def plain(op: int, process_set: Any) -> Reduction:
    return Reduction(op, 1.0, 1.0, process_set)


def allreduce(tensors: Any, name: str | None, reduction: Reduction) -> Tensors:
    name = _library.name_or_next(name, reduction.process_set)

    def pull_back(gradients: Tensors, *inputs: Tensor) -> Sequence[Tensor | None]:
        if reduction.op == basics.Adasum:
            raise NotImplementedError("An allreduce with op=hvd.Adasum has no gradient.")
        if reduction.op not in NOT_LINEAR:
            return allreduce(gradients, f"{name}.gradient", reduction)
        return [
            through_all_inputs(tensor, gradient, f"{name}.gradient.{number}", reduction)
            for number, (tensor, gradient) in enumerate(zip(inputs, gradients))
        ]

    def start() -> int:
        return _collectives.allreduce(tensors, name, reduction)

    return Collective.apply(start, pull_back, reduction.op in NOT_LINEAR, *listed(tensors))


def through_all_inputs(
    tensor: Tensor, gradient: Tensor, name: str, reduction: Reduction
) -> Tensor | None:
    """Repeats a Min, a Max or a Product on this rank, where autograd knows its gradient.

    The inputs are gathered by a sum, as an allgather would fail once a rank has joined.
    """
    if not tensor.is_floating_point():
        return None
    members = reduction.process_set
    is_mine = torch.arange(members.size(), device=tensor.device) == members.rank()
    in_my_row = torch.where(is_mine.view(-1, *[1] * tensor.dim()), tensor, 0)
    sums = allreduce([in_my_row, is_mine, gradient], name, plain(basics.Sum, members))
    rows, took_part, total_gradient = sums
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        rows = rows if rows.requires_grad else rows.requires_grad_()
        result = NOT_LINEAR[reduction.op](rows[took_part] * reduction.prescale, 0)
        result = result * reduction.postscale
    (for_rows,) = torch.autograd.grad(result, rows, total_gradient, create_graph=differentiable)
    return for_rows[members.rank()]


def allgather(
    tensors: Any, name: str | None, process_set: Any, op: int = basics.Average
) -> Tensors:
    """`op` combines the ranks' gradients."""
    name = _library.name_or_next(name, process_set)
    lengths = [tensor.shape[:1] for tensor in listed(tensors)]

    def pull_back(gradients: Tensors) -> Tensors:
        reduced = allreduce(gradients, f"{name}.gradient", plain(op, process_set))
        mine = torch.tensor(lengths, device="cpu").T
        (everyones,) = allgather(mine, f"{name}.gradient.rows", process_set)
        starts = everyones[: process_set.rank()].sum(0).tolist()
        return [each.narrow(0, at, length) for each, at, (length,) in zip(reduced, starts, lengths)]

    def start() -> int:
        return _collectives.allgather(tensors, name, process_set)

    return Collective.apply(start, pull_back, False, *listed(tensors))


def reducescatter(tensors: Any, name: str | None, reduction: Reduction) -> Tensors:
    members = reduction.process_set
    name = _library.name_or_next(name, members)

    def pull_back(gradients: Tensors) -> Tensors:
        factor = reduction.prescale * reduction.postscale
        if reduction.op == basics.Average:
            factor /= members.size()
        gathered = allgather(gradients, f"{name}.gradient", members, basics.Sum)
        return [gradient * factor for gradient in gathered]

    def start() -> int:
        return _collectives.reducescatter(tensors, name, reduction)

    return Collective.apply(start, pull_back, False, *listed(tensors))


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: Any) -> Tensors:
    name = _library.name_or_next(name, process_set)

    def pull_back(gradients: Tensors) -> Tensors:
        (average,) = allreduce(gradients, f"{name}.gradient", plain(basics.Average, process_set))
        # The others' zeros stay in the graph, as they too must take part in a second gradient.
        is_root = torch.tensor(basics.rank() == root_rank, device=average.device)
        return [torch.where(is_root, average, 0)]

    def start() -> int:
        return _collectives.broadcast(tensor, root_rank, name, process_set)

    return Collective.apply(start, pull_back, False, tensor)


class Alltoall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, splits: Any, name: str, process_set: Any) -> tuple:
        handle = _collectives.alltoall(tensor, splits, name, process_set)
        output, received_splits = _library.finish(handle)
        context.way_back = received_splits.clone(), f"{name}.gradient", process_set
        context.rows = len(tensor)
        return output, received_splits

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple:
        returned, _ = Alltoall.apply(gradient, *context.way_back)
        unsent = returned.new_zeros((context.rows - len(returned), *returned.shape[1:]))
        return torch.cat([returned, unsent]) if len(unsent) else returned, None, None, None


def alltoall(tensor: Tensor, splits: Any, name: str | None, process_set: Any) -> Tensors:
    return Alltoall.apply(tensor, splits, _library.name_or_next(name, process_set), process_set)
