"""Averages the gradients of a Gluon trainer.

The hooks are on Gluon's own Trainer, so they also serve one that holds a DistributedOptimizer.
They average before AMP looks for an overflow, and before the trainer leaves out unused weights.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable
from typing import Any

import mxnet as mx
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet._hooks import around
from horovod.mxnet._optimizer import DistributedOptimizer, unwrapped
from horovod.mxnet._reducer import Reducer
from horovod.mxnet.compression import Compression
from mxnet.gluon import Trainer


class State(enum.Enum):
    """Of a trainer's gradients."""

    LOCAL = enum.auto()  # after a backward pass or an update
    AVERAGED = enum.auto()  # by allreduce_grads()
    AVERAGED_EARLY = enum.auto()  # by clipping, in place of the next allreduce_grads()


distributed: weakref.WeakKeyDictionary[Trainer, State] = weakref.WeakKeyDictionary()  # oldest first


class DistributedTrainer(Trainer):
    """A Gluon trainer whose `allreduce_grads` and `step` average the gradients over the ranks.

    Give `step` and `update` the batch size of one rank.

    Arguments:
        params: the parameters to train, as a dictionary or a list.
        optimizer: an optimizer, or its name.
        optimizer_params: the arguments for an optimizer that is given by name.
        compression: how the gradients are compressed while they travel.
        gradient_predivide_factor: gradients are divided by this before they are summed, and
            multiplied by it afterwards.
        prefix: put before the names of the collectives. Trainers with different prefixes do not
            wait for each other.
        num_groups: if positive, the gradients are sent in this many groups.
        process_set: the ranks to average over. Any other rank uses its own gradients.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict | None = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(params, (list, tuple)):
            params = sorted(params, key=lambda param: param.name)
        # MXNet creates this kvstore only for several devices, or for row_sparse weights.
        super().__init__(params, unwrapped(optimizer), optimizer_params, kvstore="local")
        if not self._contains_sparse_weight:
            self._kvstore_params["update_on_kvstore"] = False
        factor = gradient_predivide_factor
        distribute(self, Reducer(process_set, factor, num_groups, compression, prefix or ""))


def distribute(trainer: Trainer, reducer: Reducer) -> None:
    trainer._reducer = reducer
    trainer._process_set = reducer.process_set
    distributed[trainer] = State.LOCAL


def has_peers(trainer: Trainer) -> bool:
    return hasattr(trainer, "_reducer") and trainer._reducer.has_peers


def state_of(trainer: Trainer) -> State:
    return distributed.get(trainer, State.LOCAL)  # a copy of a trainer has no entry at first


def trained(trainer: Trainer) -> dict[str, tuple]:
    """Each trained parameter's request, weight and gradient, once for each device."""
    found = {}
    for index, param in enumerate(trainer._params):
        if param.grad_req == "null":
            continue
        for device, gradient in enumerate(param.list_grad()):
            name = f"{index}.device{device}" if device else str(index)
            found[name] = param.grad_req, param._data[device], gradient
    return found


def average(trainer: Trainer) -> None:
    """A weight that only other ranks have used gets a gradient of zero from this rank."""
    entries = trained(trainer)
    if not entries:
        return
    requests, weights, gradients = zip(*entries.values())
    used = trainer._reducer.on_any_rank([bool(weight._fresh_grad) for weight in weights])
    for request, weight, gradient, is_used in zip(requests, weights, gradients, used):
        if is_used and not weight._fresh_grad:
            weight._fresh_grad = True
            if request == "write":  # it still holds the gradient of an earlier step
                array = gradient.as_nd_ndarray()
                mx.nd.zeros_like(array, out=array)
    trainer._reducer.average(list(entries), gradients)


@around(Trainer, "_init_optimizer")
def take_over_a_wrapper(original: Callable, trainer: Trainer, optimizer: Any, options: Any) -> None:
    if isinstance(optimizer, DistributedOptimizer):
        distribute(trainer, optimizer._reducer)
    original(trainer, unwrapped(optimizer), options)


@around(Trainer, "_allreduce_grads")
def average_over_ranks_too(original: Callable, trainer: Trainer) -> None:
    if has_peers(trainer):
        if state_of(trainer) is not State.AVERAGED_EARLY:
            average(trainer)
        distributed[trainer] = State.AVERAGED
    original(trainer)


@around(Trainer, "_update")
def average_if_left_out(original: Callable, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """On one device, update() needs no allreduce_grads() before it."""
    if has_peers(trainer):
        if state_of(trainer) is State.LOCAL:
            average(trainer)
        distributed[trainer] = State.LOCAL
    original(trainer, *args, **kwargs)


@around(mx.autograd, "backward")
@around(mx.nd.NDArray, "backward")
def note_new_gradients(original: Callable, *args: Any, **kwargs: Any) -> None:
    for trainer in list(distributed):
        distributed[trainer] = State.LOCAL
    original(*args, **kwargs)


def owners_of(arrays: Any) -> list[Trainer]:
    """The trainers that hold these arrays as gradients. A gradient belongs to its newest one."""
    owners = []
    remaining = {id(array) for array in arrays}
    for trainer in reversed(list(distributed)):
        held = {id(gradient) for param in trainer._params for gradient in param._grad or ()}
        if held & remaining:
            owners.append(trainer)
            remaining -= held
    return owners


@around(mx.gluon.utils, "clip_global_norm")
def average_before_clipping(original: Callable, arrays: Any, *args: Any, **kwargs: Any) -> Any:
    """One process clips the gradient of the whole batch, and not those of its parts."""
    for trainer in owners_of(arrays):
        if has_peers(trainer) and state_of(trainer) is State.LOCAL:
            average(trainer)
            distributed[trainer] = State.AVERAGED_EARLY
    return original(arrays, *args, **kwargs)
