"""One parameter's gradient on its way to the other ranks and back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class Stamp:
    """Tells later whether a tensor has been replaced, or written to."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version

    def matches(self, tensor: torch.Tensor | None) -> bool:
        unwritten = self.tensor._version == self.version
        return unwritten and tensor is self.tensor


@dataclass(eq=False)
class Slot:
    parameter: torch.Tensor
    name: str
    position: int = 0  # in the optimizer
    passes: int = 0  # the backward passes that have reached it in this step
    last_pass: int = -1
    local: Stamp | None = None  # its gradient as backward() left it, until that is averaged
    averaged: Stamp | None = None
    sent: bool = False  # its allreduce was started during backward()
    spoiled: bool = False  # and its gradient has changed since
    hook: Any = None
    accumulator: Any = None  # its autograd node, which keeps a hook only while it is held

    def watch(self, hook: Callable[[torch.Tensor], None]) -> None:
        """A frozen parameter gets the hook too, as it may be unfrozen at any time."""
        parameter = self.parameter
        if parameter.is_floating_point() or parameter.is_complex():
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            self.hook = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(trainable)

    def stop_watching(self) -> None:
        if self.hook:
            self.hook.remove()

    @property
    def was_edited(self) -> bool:
        """Whether the script has changed its gradient while that was still this rank's own."""
        return self.local is not None and not self.local.matches(self.parameter.grad)

    @property
    def average_was_edited(self) -> bool:
        gradient = self.parameter.grad
        return bool(self.averaged and gradient is not None and not self.averaged.matches(gradient))

    @property
    def average_was_replaced(self) -> bool:
        return self.average_was_edited and not self.holds_the_average

    def accept_edits(self) -> None:
        if self.average_was_edited:
            self.averaged = Stamp(self.parameter.grad)

    @property
    def holds_the_average(self) -> bool:
        return self.averaged is not None and self.averaged.tensor is self.parameter.grad

    def dense_gradient(self) -> torch.Tensor:
        gradient = self.parameter.grad
        if gradient is None:
            return self.parameter.new_zeros(self.parameter.shape)
        return gradient.to_dense() if gradient.is_sparse else gradient

    def sparse_gradient(self, sparse_dim: int) -> torch.Tensor:
        if self.parameter.grad is not None:
            return self.parameter.grad.coalesce()
        shape = self.parameter.shape
        no_rows = self.parameter.new_zeros((sparse_dim, 0), dtype=torch.long)
        no_values = self.parameter.new_zeros((0, *shape[sparse_dim:]))
        return torch.sparse_coo_tensor(no_rows, no_values, shape, check_invariants=False)

    def receive(self, average: torch.Tensor) -> None:
        gradient = self.parameter.grad
        if average.is_sparse or average is gradient:
            self.parameter.grad = average
        elif gradient is None or gradient.is_sparse:
            self.parameter.grad = torch.empty_like(self.parameter).copy_(average)
        elif self.local and gradient._version == 0 and gradient.stride() == average.stride():
            gradient.set_(average)  # autograd has just made it, so nothing shares its memory
        else:
            gradient.copy_(average)
        self.local = None
        self.averaged = Stamp(self.parameter.grad)

    def share_out_the_sum(self, ranks: int) -> None:
        """Before a gradient that holds the sum over all ranks is summed again."""
        if self.holds_the_average:
            self.parameter.grad.detach().div_(ranks)
        self.averaged = None

    def forget_the_step(self) -> None:
        self.passes, self.last_pass = 0, -1
        self.local = None
        self.spoiled = self.sent
