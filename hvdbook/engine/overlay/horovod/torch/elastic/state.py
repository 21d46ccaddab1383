"""What an elastic PyTorch job commits, goes back to after a failure, and sends to new workers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from horovod.common import _snapshots
from horovod.common.elastic import ObjectState
from horovod.torch import _extra_state
from horovod.torch.functions import (
    allgather_object,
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
    """For a scheduler, or anything else with state_dict() and load_state_dict()."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.live: dict[str, Any] = {}  # what its state may refer to, such as the optimizer

    def save(self) -> None:
        self._snapshot = _snapshots.Snapshot({"state": self.value.state_dict()}, self.live)

    def restore(self) -> None:
        self.value.load_state_dict(self._snapshot.load()["state"])

    def sync(self) -> None:
        mine = {"state": self.value.state_dict()}
        roots = _snapshots.broadcast(mine, self.live, broadcast_object, rank())
        self.value.load_state_dict(roots["state"])


class SamplerStateHandler(_StateDictHandler):
    """An ElasticSampler shares out the remaining samples when it loads its state."""


class _TensorsHandler(StateHandler):
    """For an object whose state_dict() is mostly tensors."""

    def save(self) -> None:
        self._committed = copy.deepcopy(self.value.state_dict())


class ModelStateHandler(_TensorsHandler):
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


class OptimizerStateHandler(_TensorsHandler):
    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._committed))  # it would work in the original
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


def _handled_within(name: str, value: Any) -> Iterator[tuple[str, Any, type[StateHandler]]]:
    """The value with its kind of handler, or else the items of a list, a tuple or a dictionary."""
    kinds = [handler for its_type, handler in _handler_registry if isinstance(value, its_type)]
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        kinds.append(_StateDictHandler)
    if kinds:
        yield name, value, kinds[0]
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, (int, float, str)):
                yield from _handled_within(f"{name}[{key!r}]", item)


class TorchState(ObjectState):
    """The state of a PyTorch job. Each argument becomes an attribute of the same name.

    Arguments:
        model: a module, or None.
        optimizer: an optimizer, or None.
        kwargs: more of either, objects that have a state_dict(), and anything that can be pickled.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
        # The handlers keep these objects' contents, and ObjectState which objects they are.
        super().__init__(broadcast_object, rank, **dict.fromkeys(["model", "optimizer", *kwargs]))
        self.__dict__.update(kwargs, model=model, optimizer=optimizer)
        TorchState.save(self)

    def save(self) -> None:
        self._find_handlers()
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        committed = self._handlers
        try:
            self._send_all()
        finally:  # a worker may fail meanwhile
            self._use_handlers(committed)
        TorchState.save(self)  # or a new worker could fall back to its random start

    def _send_all(self) -> None:
        self._find_handlers()
        kinds = {name: type(each.value).__qualname__ for name, each in self._handlers.items()}
        everyones = allgather_object(kinds, name="elastic_state")
        # What a new worker does not have yet is sent whole.
        shared = [name for name in everyones[0] if len({each.get(name) for each in everyones}) == 1]
        self._use_handlers({name: self._handlers[name] for name in shared})
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def _find_handlers(self) -> None:
        """The script may have assigned other objects since the last commit."""
        handlers = {}
        for attribute in self._saved_state:
            for name, value, kind in _handled_within(attribute, getattr(self, attribute)):
                known = self._handlers.get(name)
                handlers[name] = known if known and known.value is value else kind(value)
        self._use_handlers(handlers)

    def _use_handlers(self, handlers: dict[str, StateHandler]) -> None:
        self._handlers = handlers
        live = self._by_reference()
        for handler in handlers.values():
            if isinstance(handler, _StateDictHandler):
                handler.live = live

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
        if target.layout != torch.strided:
            return source
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        is_whole = target.untyped_storage().nbytes() == target.nbytes  # and no part of a larger one
        if is_alike and is_whole and target.is_leaf:
            target.detach().copy_(source)
            return target
        return source.to(target.device)
