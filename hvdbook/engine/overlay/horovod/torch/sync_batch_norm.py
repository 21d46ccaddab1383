"""Batch normalisation over the batches of all ranks, on CPUs and on GPUs."""

from __future__ import annotations

from typing import Any

import torch
from horovod.torch import mpi_ops
from torch.nn.modules.batchnorm import _BatchNorm


def sum_over_ranks(tensor: torch.Tensor, name: str) -> torch.Tensor:
    return mpi_ops.allreduce_(tensor, name=f"sync_batch_norm.{name}", op=mpi_ops.Sum)


def other_axes(batch: torch.Tensor) -> list[int]:
    return [axis for axis in range(batch.dim()) if axis != 1]


def by_channel(values: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """In the shape that spreads them over a batch, and in at least float32."""
    dtype = torch.promote_types(batch.dtype, torch.float32)
    return values.to(dtype).view(-1, *[1] * (batch.dim() - 2))


@torch.no_grad()
def statistics(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each channel's count, mean and variance. A rank's batch may be smaller, or empty."""
    sums = batch.new_zeros((3, batch.shape[1]), dtype=torch.float64)
    count = batch.numel() // batch.shape[1]
    if count:
        wide = batch.to(torch.promote_types(batch.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, other_axes(batch), correction=0)
        sums[0] = count
        sums[1] = count * mean.double()
        sums[2] = count * (variance.double() + mean.double() ** 2)
    counts, total, squares = sum_over_ranks(sums, "statistics")
    mean = total / counts
    return counts, mean, (squares / counts - mean**2).clamp(min=0)


class Normalise(torch.autograd.Function):
    """It keeps only its input for the backward pass, as PyTorch's own layer does."""

    @staticmethod
    def forward(context: Any, batch: Any, weight: Any, bias: Any, moments: tuple) -> torch.Tensor:
        context.save_for_backward(batch, weight)
        context.moments = moments
        _, mean, inverse_deviation = moments
        output = (batch - by_channel(mean, batch)) * by_channel(inverse_deviation, batch)
        if weight is not None:
            output *= by_channel(weight, batch)
        if bias is not None:
            output += by_channel(bias, batch)
        return output.to(batch.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple:
        batch, weight = context.saved_tensors
        counts, mean, inverse_deviation = context.moments
        scale = by_channel(inverse_deviation, batch)
        normalised = (batch - by_channel(mean, batch)) * scale
        for_bias = gradient.sum(other_axes(batch), dtype=scale.dtype)
        for_weight = (gradient * normalised).sum(other_axes(batch))
        needs_batch, needs_weight, needs_bias, _ = context.needs_input_grad
        for_batch = None
        if needs_batch:
            # The optimizer averages the other two. This one depends on all ranks' gradients.
            means = sum_over_ranks(torch.stack([for_bias, for_weight]), "gradients") / counts
            shift, slope = (by_channel(each, batch) for each in means)
            if weight is not None:
                scale = scale * by_channel(weight, batch)
            for_batch = (gradient - shift - normalised * slope) * scale
        for_weight = for_weight if needs_weight else None
        for_bias = for_bias if needs_bias else None
        return for_batch, for_weight, for_bias, None


class SyncBatchNorm(_BatchNorm):
    """As torch.nn.BatchNorm1d, 2d and 3d, with their arguments, but over the batches of all ranks.

    While it trains, every rank must call it.
    """

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs at least 2 dimensions, and got {input.dim()}.")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(input)
        if self.training or not self.track_running_stats:
            return self._by_the_batches(input)
        return torch.nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps
        )

    @torch.jit.unused
    def _by_the_batches(self, batch: torch.Tensor) -> torch.Tensor:
        if mpi_ops.size() == 1:
            return _BatchNorm.forward(self, batch)
        counts, mean, variance = statistics(batch)
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            momentum = self.momentum
            if momentum is None:  # the plain average of all batches so far
                momentum = 1 / self.num_batches_tracked.item()
            unbiased = variance * counts / (counts - 1).clamp(min=1)
            self.running_mean.lerp_(mean.to(self.running_mean), momentum)
            self.running_var.lerp_(unbiased.to(self.running_var), momentum)
        moments = counts, mean, torch.rsqrt(variance + self.eps)
        return Normalise.apply(batch, self.weight, self.bias, moments)
