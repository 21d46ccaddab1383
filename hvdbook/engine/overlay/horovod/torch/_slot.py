"""One parameter's gradient on its way to the other ranks and back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from horovod.torch._stamps import Stamp


def count_users(tensor: torch.Tensor) -> int:
    """How many tensors use its memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` counts too


@dataclass(eq=False)
class Slot:
    parameter: torch.Tensor
    name: str
    arrival: int = 0  # its place among the gradients of the last pass that reached it
    stream: Any = None  # on a GPU, the one that made its gradient
    is_channels_last: bool = False  # on all ranks, when they made their plan
    is_kept: bool = False  # the script has kept a gradient from its bucket beyond the step
    passes: int = 0  # the backward passes that have reached it in this step
    last_pass: int = -1
    local: Stamp | None = None  # its gradient as backward() left it, until that is averaged
    averaged: Stamp | None = None
    sent: bool = False  # its allreduce was started during backward()
    bucket: int = 0  # the number of the bucket that it was sent in
    spoiled: bool = False  # and its gradient has changed since
    between_passes: list[torch.Tensor] = field(default_factory=list)  # checksums, in pairs
    hook: Any = None
    attributes: dict | None = None  # the parameter's __dict__ when it got the hook
    accumulator: Any = None  # its autograd node, which keeps a hook only while it is held

    def watch(self, hook: Callable[[torch.Tensor], None]) -> None:
        """A frozen parameter gets the hook too, as it may be unfrozen at any time."""
        parameter = self.parameter
        self.stop_watching()
        if parameter.is_floating_point() or parameter.is_complex():
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            self.hook = parameter.register_post_accumulate_grad_hook(hook)
            if self.was_swapped:  # autograd hears of the hooks only when they are assigned
                parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
            parameter.requires_grad_(trainable)
        self.attributes = vars(parameter)

    def stop_watching(self) -> None:
        if self.hook:
            self.hook.remove()

    @property
    def was_swapped(self) -> bool:
        """torch.utils.swap_tensors takes away a parameter's hooks, and also its __dict__."""
        return self.attributes is not None and self.attributes is not vars(self.parameter)

    @property
    def stamp(self) -> Stamp | None:
        return self.local or self.averaged

    @property
    def holds_the_average(self) -> bool:
        return self.averaged is not None and self.averaged.tensor is self.parameter.grad

    @property
    def gradient_dtype(self) -> torch.dtype | None:
        """None if its gradient may have any type."""
        return getattr(self.parameter, "grad_dtype", self.parameter.dtype)  # since PyTorch 2.10

    @property
    def kind(self) -> tuple[torch.device, torch.dtype | None]:
        return self.parameter.device, self.gradient_dtype

    def dense_gradient(self) -> torch.Tensor:
        gradient = self.parameter.grad
        if gradient is None:
            return self.parameter.new_zeros(self.parameter.shape, dtype=self.gradient_dtype)
        return gradient.to_dense() if gradient.is_sparse else gradient

    def sparse_gradient(self, sparse_dim: int) -> torch.Tensor:
        if self.parameter.grad is not None:
            return self.parameter.grad.coalesce()
        shape = self.parameter.shape
        no_rows = self.parameter.new_zeros((sparse_dim, 0), dtype=torch.long)
        no_values = self.parameter.new_zeros((0, *shape[sparse_dim:]), dtype=self.gradient_dtype)
        return torch.sparse_coo_tensor(no_rows, no_values, shape, check_invariants=False)

    def receive(self, average: torch.Tensor, may_borrow: bool) -> None:
        """A gradient that borrows takes over the average's memory, which saves a copy."""
        gradient = self.parameter.grad
        borrowed = None
        if average.is_sparse or average is gradient:
            self.parameter.grad = average
        elif gradient is None or gradient.is_sparse:
            empty = torch.empty_like(self.parameter, dtype=self.gradient_dtype or average.dtype)
            self.parameter.grad = empty.copy_(average)
        elif not self.local or gradient._version > 0:  # the script may have views of it
            gradient.copy_(average)
        elif may_borrow and self.fits(average, gradient):
            gradient.set_(average)
            borrowed = average
        else:
            if count_users(gradient) > 1:  # autograd may give two parameters views of one gradient
                gradient.set_(torch.empty_like(gradient))
            gradient.copy_(average)
        self.local = None
        self.between_passes.clear()
        self.averaged = Stamp(self.parameter.grad, borrowed)

    def fits(self, average: torch.Tensor, gradient: torch.Tensor) -> bool:
        has_its_layout = average.stride() in (gradient.stride(), self.parameter.stride())
        return has_its_layout and average.dtype == gradient.dtype

    def share_out_the_sum(self, ranks: int) -> None:
        """Before a gradient that holds the sum over all ranks is summed again."""
        if self.holds_the_average:
            self.parameter.grad.detach().div_(ranks)
        self.averaged = None

    def forget_the_step(self) -> None:
        self.passes, self.last_pass = 0, -1
        self.local = None
        self.between_passes.clear()
        self.spoiled = self.sent
