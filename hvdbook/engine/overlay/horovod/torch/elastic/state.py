"""What an elastic PyTorch job commits, goes back to after a failure, and sends to new workers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from horovod.common.elastic import ObjectState
from horovod.torch import _extra_state
from horovod.torch.functions import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from horovod.torch.mpi_ops import rank


class StateHandler:
    """Commits, restores and syncs one object in place, as others may refer to it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For a scheduler, a sampler, or anything else with state_dict() and load_state_dict()."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        _StateDictHandler.save(self)

    def save(self) -> None:
        self._committed = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # A copy, as the object may go on to work in what it is given.
        self.value.load_state_dict(copy.deepcopy(self._committed))

    def sync(self) -> None:
        state = broadcast_object(self.value.state_dict())
        self.value.load_state_dict(copy.deepcopy(state))


class SamplerStateHandler(_StateDictHandler):
    """An ElasticSampler shares out the remaining samples when it loads its state."""


class ModelStateHandler(_StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(self._committed_for_loading())
        self.value.zero_grad()  # the failed step may have left some

    def _committed_for_loading(self) -> dict[str, Any]:
        """A module copies its tensors as it loads them, but may keep its extra state."""
        state = copy.copy(self._committed)
        state.update(copy.deepcopy(_extras_of(state)))
        return state

    def sync(self) -> None:
        state = self.value.state_dict()
        extras = _extras_of(state)
        broadcast_parameters({key: state[key] for key in state if key not in extras}, root_rank=0)
        state.update(copy.deepcopy(broadcast_object(extras)))
        self.value.load_state_dict(state)


def _extras_of(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if _extra_state.is_extra(key, value)}


class OptimizerStateHandler(_StateDictHandler):
    def restore(self) -> None:
        super().restore()
        self._undo_the_casts()
        self.value.zero_grad()

    def _undo_the_casts(self) -> None:
        """Loading gives the state its parameter's type, which would round float32 to bfloat16."""
        numbers = _in_groups(self._committed.get("param_groups", []))
        for number, parameter in zip(numbers, _in_groups(self.value.param_groups)):
            for key, committed in self._committed.get("state", {}).get(number, {}).items():
                loaded = self.value.state[parameter].get(key)
                if torch.is_tensor(committed) and getattr(loaded, "dtype", None) != committed.dtype:
                    self.value.state[parameter][key] = committed.clone()

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


def _in_groups(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


class _ScalerHandler(_StateDictHandler):
    def restore(self) -> None:
        super().restore()
        # After a failure inside its step(), it would take the next gradients for unscaled ones.
        vars(self.value).get("_per_optimizer_states", {}).clear()


class _ParameterHandler(StateHandler):
    def __init__(self, value: torch.Tensor) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._committed = self.value.detach().clone()

    def restore(self) -> None:
        self.value.detach().copy_(self._committed)
        self.value.grad = None

    def sync(self) -> None:
        broadcast_parameters([self.value], root_rank=0)


_handler_registry: list[tuple[type, type[StateHandler]]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (torch.nn.Parameter, _ParameterHandler),
    (getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), _ScalerHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Pairs of a type and its handler. The first pair that fits an object is used."""
    return _handler_registry


def set_handler_registry(registry: list[tuple[type, type[StateHandler]]]) -> None:
    global _handler_registry
    _handler_registry = registry


def _handlers_within(name: str, value: Any) -> Iterator[tuple[str, StateHandler]]:
    """The value's own handler, or else those of the items in a list, a tuple or a dictionary."""
    kinds = [handler for its_type, handler in _handler_registry if isinstance(value, its_type)]
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        kinds.append(_StateDictHandler)
    if kinds:
        yield name, kinds[0](value)
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _handlers_within(f"{name}[{key!r}]", item)


class TorchState(ObjectState):
    """The state of a PyTorch job. Each argument becomes an attribute of the same name.

    Arguments:
        model: a module, or None.
        optimizer: an optimizer, or None.
        kwargs: more of either, objects that have a state_dict(), and anything that can be pickled.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._handlers = dict(pair for item in values.items() for pair in _handlers_within(*item))
        self.__dict__.update(values)
        others = {name: value for name, value in values.items() if name not in self._handlers}
        super().__init__(bcast_object=broadcast_object, get_rank=rank, **others)

    def __setattr__(self, name: str, value: Any) -> None:
        handler = vars(self).get("_handlers", {}).get(name)
        if handler and handler.value is not value:
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
            handler.save()  # or a new worker could fall back to its random start
        super().sync()

    def _by_reference(self) -> dict[str, Any]:
        found = {name: handler.value for name, handler in self._handlers.items()}
        for name, value in list(found.items()):
            if isinstance(value, torch.nn.Module):
                found.update(value.named_modules(prefix=name))
                found.update(value.named_parameters(prefix=name))
                found.update(value.named_buffers(prefix=name))
        return found

    def _refill(self, target: Any, source: Any) -> Any:
        if not (torch.is_tensor(target) and torch.is_tensor(source)):
            return super()._refill(target, source)
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        if is_alike and target.is_leaf and target.is_contiguous():
            target.detach().copy_(source)
            return target
        return source.to(target.device)
