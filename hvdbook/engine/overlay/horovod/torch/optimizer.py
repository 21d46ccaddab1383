"""DistributedOptimizer for PyTorch."""

from __future__ import annotations

import contextlib
import functools
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from horovod.torch import _adasum, mpi_ops
from horovod.torch._backward import untraced
from horovod.torch._reducer import Reducer
from horovod.torch._settings import Settings, checked_names
from horovod.torch.compression import Compression

SYNCHRONIZED_TWICE = (
    "optimizer.step() called without optimizer.skip_synchronize() after optimizer.synchronize() "
    "exchanges the gradients a second time. Put it inside `with optimizer.skip_synchronize():`."
)


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = mpi_ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: Any = mpi_ops.global_process_set,
) -> torch.optim.Optimizer:
    """Makes an optimizer average its gradients over the ranks, and returns that same optimizer.

    The gradients are averaged when backward() returns, so they can be clipped or unscaled as in
    one process.

    Arguments:
        optimizer: keeps its state, attributes, hooks and schedulers.
        named_parameters: names for the collectives, usually model.named_parameters().
        compression: hvd.Compression.fp16 halves what is sent.
        backward_passes_per_step: so many passes are summed on each rank before the exchange.
            After fewer, call synchronize() before you read or change a gradient.
        op: hvd.Average, hvd.Sum, or hvd.Adasum.
        gradient_predivide_factor: a part of the division that is done before the sum.
        num_groups: the old name of `groups`.
        groups: the number of groups to send the gradients in, or those groups, as lists.
        sparse_as_dense: send sparse gradients as dense ones.
        process_set: the ranks to average over.
    """
    mpi_ops.size()  # which raises before hvd.init()
    if num_groups != 0:
        warnings.warn("num_groups is now called groups.", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    settings = Settings(
        names=checked_names(optimizer, named_parameters),
        compression=compression,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        groups=groups,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    return distribute(optimizer, settings)


def distribute(optimizer: Any, settings: Settings) -> Any:
    if not hasattr(optimizer.__class__, "_plain_class"):
        optimizer.__class__ = distributed_class(optimizer.__class__)
        if "step" in vars(optimizer):
            optimizer.step = around_a_patched_step(optimizer)
    optimizer._horovod = Stepper(optimizer, settings)
    for name in ("op", "gradient_predivide_factor", "sparse_as_dense", "process_set"):
        vars(optimizer).setdefault(name, getattr(settings, name))
    return optimizer


def around_a_patched_step(optimizer: Any) -> Callable[..., Any]:
    """A scheduler puts a step() on the object itself, which calls that of the plain class."""
    patched, reference = optimizer.step, weakref.proxy(optimizer)

    @functools.wraps(patched)
    def step(*args: Any, **kwargs: Any) -> Any:
        return reference._horovod.step(patched, args, kwargs)

    return step


def unpickle(plain_class: Any, state: dict, settings: Settings) -> Any:
    optimizer = plain_class.__new__(plain_class)
    optimizer.__setstate__(state)
    if settings.process_set is None:
        settings.process_set = mpi_ops.global_process_set
    distribute(optimizer, settings)._horovod.reducer.is_in_use = False
    return optimizer


def call(function: Callable[[], None]) -> None:
    function()


class Stepper:
    """What Horovod adds to one optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self.optimizer = weakref.proxy(optimizer)
        self.settings = settings
        self.call_untraced = untraced(call)
        self.skipping = False
        self.just_synchronized = False
        self.stepping = False
        names = settings.named(optimizer)
        by_adasum = settings.op == mpi_ops.Adasum
        self.adasum = _adasum.Adasum(settings, names) if by_adasum else None
        self.reducer = Reducer(settings, {} if by_adasum else names)

    def follow_the_parameters(self) -> None:
        (self.adasum or self.reducer).track(self.settings.named(self.optimizer))
        self.call_untraced(self.reducer.note_the_thread)

    def synchronize(self) -> None:
        mpi_ops.size()  # which raises before hvd.init() and after hvd.shutdown()
        self.follow_the_parameters()
        self.call_untraced(self.reducer.synchronize)

    def step(self, own_step: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        if self.stepping:  # the optimizer's step() has called itself
            return own_step(*args, **kwargs)
        self.stepping = True
        try:
            if not self.adasum:
                return self.step_with_averages(own_step, args, kwargs)
            self.follow_the_parameters()
            step = functools.partial(own_step, *args, **kwargs)
            return self.adasum.step(step) if mpi_ops.size() > 1 else step()
        finally:
            self.stepping = self.just_synchronized = False

    def step_with_averages(self, own_step: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self.averaging(kwargs["closure"])}
        elif args and callable(args[0]):
            args = (self.averaging(args[0]), *args[1:])
        elif not self.skipping:
            if self.just_synchronized and not self.reducer.passes:
                warnings.warn(SYNCHRONIZED_TWICE, stacklevel=4)
            self.synchronize()
        self.reducer.raise_any_failure()  # also under skip_synchronize()
        result = own_step(*args, **kwargs)
        self.reducer.end_the_step()
        self.reducer.forget_the_averages()
        return result

    def averaging(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def averaged_closure() -> Any:
            loss = closure()
            self.reducer.raise_any_failure()
            if not self.skipping:
                self.synchronize()
            elif self.settings.op != mpi_ops.Average:  # the script may have summed it already
                return loss
            return self.shared(loss) if self.may_decide_by_the_loss() else loss

        return averaged_closure

    def may_decide_by_the_loss(self) -> bool:
        """L-BFGS is the only one of PyTorch's own optimizers that does."""
        plain_class = self.optimizer._plain_class
        is_pytorchs = plain_class.__module__.startswith("torch.optim.")
        return plain_class is torch.optim.LBFGS or not is_pytorchs

    def shared(self, loss: Any) -> Any:
        """The loss of all ranks, so that all take the same decisions."""
        if not self.reducer.is_active():
            return loss
        is_tensor = torch.is_tensor(loss) and loss.numel() == 1
        is_number = isinstance(loss, numbers.Real)
        value = loss.item() if is_tensor else loss if is_number else 0
        device = self.optimizer.param_groups[0]["params"][0].device
        total = mpi_ops.allreduce_(
            torch.tensor(value, dtype=torch.float64, device=device),
            name="closure_loss",
            op=self.settings.op,
            process_set=self.settings.process_set,
        )
        if is_tensor:
            return torch.full_like(loss, total.item())
        return total.item() if is_number else loss


@functools.cache
def distributed_class(plain_class: Any) -> type:
    class Distributed(plain_class):
        _plain_class = plain_class

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise TypeError("Make a plain optimizer, and give it to hvd.DistributedOptimizer.")

        def step(self, *args: Any, **kwargs: Any) -> Any:
            return self._horovod.step(super().step, args, kwargs)

        step.hooked = True  # type: ignore[attr-defined]  # or PyTorch would run step hooks twice

        def synchronize(self) -> None:
            """Returns once the gradients are averaged."""
            self._horovod.reducer.forget_overwritten_averages()
            self._horovod.synchronize()
            self._horovod.just_synchronized = True

        @contextlib.contextmanager
        def skip_synchronize(self) -> Iterator[None]:
            """Inside this block, step() takes the gradients as they are."""
            if self._horovod.adasum and mpi_ops.size() > 1:
                raise AssertionError("Adasum combines the steps, so call step() by itself.")
            self._horovod.skipping = True
            try:
                yield
            finally:
                self._horovod.skipping = False

        def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
            self._horovod.follow_the_parameters()
            self._horovod.reducer.watch_the_swapped()
            self._horovod.reducer.forget_the_step()
            self._horovod.reducer.forget_the_averages()
            return super().zero_grad(*args, **kwargs)

        def add_param_group(self, *args: Any, **kwargs: Any) -> Any:
            result = super().add_param_group(*args, **kwargs)
            self._horovod.follow_the_parameters()
            return result

        def set_backward_passes_per_step(self, passes: int) -> None:
            self._horovod.settings.backward_passes_per_step = passes

        backward_passes_per_step = property(
            lambda self: self._horovod.settings.backward_passes_per_step,
            set_backward_passes_per_step,
        )

        @property
        def _parameter_names(self) -> dict[torch.Tensor, str]:
            return self._horovod.settings.named(self)

        def __reduce_ex__(self, protocol: Any) -> tuple:
            settings = replace(self._horovod.settings, names=self._parameter_names)
            if settings.process_set is mpi_ops.global_process_set:
                settings.process_set = None  # a copy of it would not be the global one
            state = dict(plain_class.__getstate__(self))
            for ours in ("_horovod", "step", "process_set"):
                state.pop(ours, None)
            return unpickle, (plain_class, state, settings)

    Distributed.__name__ = Distributed.__qualname__ = plain_class.__name__
    return Distributed
