"""The wrapper for an optimizer."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet._reducer import Reducer


class DistributedOptimizer(mx.optimizer.Optimizer):
    """An optimizer that averages each gradient over the ranks before it updates the weight.

    Its attributes, such as `lr` and `rescale_grad`, are those of the optimizer inside.

    Arguments:
        optimizer: the optimizer that makes the update.
        gradient_predivide_factor: gradients are divided by this before they are summed, and
            multiplied by it afterwards.
        num_groups: if positive, the gradients of one update are sent in this many groups.
        process_set: the ranks to average over. Any other rank uses its own gradients.
    """

    def __init__(
        self,
        optimizer: mx.optimizer.Optimizer,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(f"{optimizer!r} is not an optimizer. See mx.optimizer.create.")
        self._process_set = process_set
        self._reducer = Reducer(process_set, gradient_predivide_factor, num_groups)
        self._optimizer = unwrapped(optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("_optimizer")
        if inner is not None and hasattr(inner, name):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict:
        return dict(vars(self))

    def __setstate__(self, state: dict) -> None:
        self.__dict__.update(state)

    def _do_allreduce(self, index: Any, grad: Any) -> None:
        if isinstance(index, (list, tuple)):
            self._reducer.average(index, grad)
        else:
            self._reducer.average([index], [grad])

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._do_allreduce(index, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._do_allreduce(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: dict) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: dict) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)


def unwrapped(optimizer: Any) -> Any:
    return optimizer._optimizer if isinstance(optimizer, DistributedOptimizer) else optimizer
