"""Batch normalisation over the batches of all ranks, on CPUs and on GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from horovod.torch import mpi_ops
from torch.nn.modules.batchnorm import _BatchNorm

# For each channel: how many numbers all ranks have, their mean, and their variance.
Statistics = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def sum_over_ranks(tensor: torch.Tensor, name: str) -> torch.Tensor:
    return mpi_ops.allreduce(tensor, name=f"sync_batch_norm.{name}", op=mpi_ops.Sum)


def other_axes(batch: torch.Tensor) -> list[int]:
    return [axis for axis in range(batch.dim()) if axis != 1]


def by_channel(values: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """In the shape that spreads them over a batch, and in at least float32."""
    dtype = torch.promote_types(batch.dtype, torch.float32)
    return values.to(dtype).view(-1, *[1] * (batch.dim() - 2))


def statistics(batch: torch.Tensor) -> Statistics:
    """A rank's batch may be smaller than the others', or empty."""
    wide = batch.to(torch.promote_types(batch.dtype, torch.float32))
    count = batch.numel() // batch.shape[1]
    if count:
        variance, mean = torch.var_mean(wide, other_axes(batch), correction=0)
    else:  # zeros that are in the graph, as this rank too takes part in a second gradient
        variance = mean = wide.sum(other_axes(batch))
    mean, variance = mean.double(), variance.double()
    mine = count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    counts, total, squares = sum_over_ranks(mine, "statistics")
    counts = counts.detach()
    mean = total / counts.clamp(min=1)
    return counts, mean, (squares / counts.clamp(min=1) - mean**2).clamp(min=0)


class Normalise(torch.autograd.Function):
    """It keeps only its input for the backward pass, as PyTorch's own layer does."""

    @staticmethod
    def forward(
        context: Any, batch: Any, weight: Any, bias: Any, known: Statistics, epsilon: float
    ) -> torch.Tensor:
        context.save_for_backward(batch, weight)
        context.known, context.epsilon = known, epsilon
        _, mean, variance = known
        scale = by_channel(torch.rsqrt(variance + epsilon), batch)
        output = (batch - by_channel(mean, batch)) * scale
        if weight is not None:
            output *= by_channel(weight, batch)
        if bias is not None:
            output += by_channel(bias, batch)
        return output.to(batch.dtype)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple:
        batch, weight = context.saved_tensors
        # A second gradient also flows through the statistics, so they must be in its graph.
        counts, mean, variance = statistics(batch) if torch.is_grad_enabled() else context.known
        scale = by_channel(torch.rsqrt(variance + context.epsilon), batch)
        normalised = (batch - by_channel(mean, batch)) * scale
        for_bias = gradient.sum(other_axes(batch), dtype=scale.dtype)
        for_weight = (gradient * normalised).sum(other_axes(batch))
        needs_batch, needs_weight, needs_bias, *_ = context.needs_input_grad
        for_batch = None
        if needs_batch:
            # The optimizer averages the other two. This one depends on all ranks' gradients.
            sums = sum_over_ranks(torch.stack([for_bias, for_weight]), "gradients")
            shift, slope = (by_channel(each / counts.clamp(min=1), batch) for each in sums)
            if weight is not None:
                scale = scale * by_channel(weight, batch)
            for_batch = (gradient - shift - normalised * slope) * scale
        for_weight = for_weight if needs_weight else None
        for_bias = for_bias if needs_bias else None
        return for_batch, for_weight, for_bias, None, None


def train_on_all_batches(layer: _BatchNorm, batch: torch.Tensor) -> torch.Tensor:
    if batch.shape[1] != layer.num_features and (layer.affine or layer.running_mean is not None):
        raise ValueError(f"The layer has {layer.num_features} channels, and got {batch.shape}.")
    with torch.no_grad():
        known = counts, mean, variance = statistics(batch)
    # Reading the count waits for the GPU, and is needed only where this rank has too few.
    in_all = counts[0].item() if batch.numel() <= batch.shape[1] else float("inf")
    if in_all == 1:
        raise ValueError("Training needs more than 1 value per channel, in all ranks together.")
    if layer.track_running_stats and layer.running_mean is not None:
        layer.num_batches_tracked.add_(1)
        momentum = layer.momentum
        if momentum is None:  # the plain average of all batches so far
            momentum = 1 / layer.num_batches_tracked.item()
        if in_all:
            unbiased = variance * counts / (counts - 1)
            layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
            layer.running_var.lerp_(unbiased.to(layer.running_var), momentum)
    return Normalise.apply(batch, layer.weight, layer.bias, known, layer.eps)


def left_out_of_torchscript(method: Callable) -> Callable:
    """So that a model in eval() can be scripted, for as long as PyTorch has TorchScript."""
    has_torchscript = hasattr(torch, "jit") and hasattr(torch.jit, "unused")
    return torch.jit.unused(method) if has_torchscript else method


class SyncBatchNorm(_BatchNorm):
    """As torch.nn.BatchNorm1d, 2d and 3d, with their arguments, but over the batches of all ranks.

    While it trains, every rank must call it. In eval() it sends nothing.
    """

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs at least 2 dimensions, and got {input.dim()}.")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(input)
        if self.training:
            return self._train(input)
        mean, variance = self.running_mean, self.running_var
        by_the_batch = mean is None and variance is None
        return torch.nn.functional.batch_norm(
            input, mean, variance, self.weight, self.bias, by_the_batch, 0.0, self.eps
        )

    @left_out_of_torchscript
    def _train(self, batch: torch.Tensor) -> torch.Tensor:
        if mpi_ops.size() == 1:
            return _BatchNorm.forward(self, batch)
        return train_on_all_batches(self, batch)


def over_horovods_ranks(own_forward: Callable) -> Callable:
    """PyTorch's own SyncBatchNorm knows only torch.distributed, and without it trains alone."""

    @functools.wraps(own_forward)
    def forward(self: torch.nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
        has_its_own_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        needs_ours = self.training and mpi_ops.is_initialized() and mpi_ops.size() > 1
        if has_its_own_ranks or not needs_ours:
            return own_forward(self, input)
        self._check_input_dim(input)
        return train_on_all_batches(self, input)

    return forward


torch.nn.SyncBatchNorm.forward = over_horovods_ranks(torch.nn.SyncBatchNorm.forward)
