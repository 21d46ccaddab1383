"""Broadcasts a model's parameters."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from horovod.mxnet import _collectives, _module, mpi_ops
from mxnet.gluon import Parameter, ParameterDict


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Gives every rank the root's parameters.

    A parameter whose initialization is deferred is sent when the first batch initializes it.

    Arguments:
        params: the result of `Block.collect_params()` or of `Module.get_params()`, or a
            dictionary of arrays or parameters.
        root_rank: the rank whose values all get.
        prefix: put before the names of the collectives.
    """
    if mpi_ops.size() == 1:
        return
    named = [(f"{prefix or ''}{key}", value) for key, value in items_of(params)]
    with mx.autograd.pause():
        for name, value in named:
            if not isinstance(value, Parameter):
                _collectives.broadcast_(value, root_rank, name)
            elif value._deferred_init:
                broadcast_once_initialized(value, root_rank, name)
            elif value._stype == "default":
                broadcast_to_all_devices(value, root_rank, name)
        broadcast_sparse_weights(named, root_rank)
        _module.copy_back(value for _, value in named)


def items_of(params: Any) -> list[tuple[Any, Any]]:
    parts = params if isinstance(params, tuple) else [params]
    if not all(isinstance(part, (dict, ParameterDict)) for part in parts):
        raise ValueError(
            f"Cannot broadcast a {type(params).__name__}. Pass collect_params(), get_params() "
            "or a dictionary."
        )
    return [(key, part[key]) for part in parts for key in sorted(part.keys())]


def broadcast_to_all_devices(param: Parameter, root_rank: int, name: str) -> None:
    first, *others = param._check_and_get(param._data, list)
    _collectives.broadcast_(first, root_rank, name)
    for other in others:
        first.copyto(other)


def broadcast_once_initialized(param: Parameter, root_rank: int, name: str) -> None:
    initialize = param._init_impl

    def initialize_and_broadcast(*args: Any) -> None:
        param._init_impl = initialize  # a later call, as in reset_ctx, may be on one rank only
        initialize(*args)
        with mx.autograd.pause():
            broadcast_to_all_devices(param, root_rank, name)

    param._init_impl = initialize_and_broadcast


def broadcast_sparse_weights(named: list[tuple[str, Any]], root_rank: int) -> None:
    """Their trainer's kvstore has all their rows. set_data() empties it, so all are read first."""
    weights = [
        (name, each, each._reduce() if each._trainer else each._check_and_get(each._data, list)[0])
        for name, each in named
        if isinstance(each, Parameter) and each._stype != "default" and not each._deferred_init
    ]
    for name, param, value in weights:
        param.set_data(_collectives.broadcast(value, root_rank, name))
