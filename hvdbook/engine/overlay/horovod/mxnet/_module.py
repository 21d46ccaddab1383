"""Hooks for Module, which creates its own optimizer and computes with copies of its weights."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from horovod.mxnet import mpi_ops
from horovod.mxnet._hooks import around
from horovod.mxnet._optimizer import DistributedOptimizer
from mxnet.module import Module
from mxnet.ndarray import NDArray

with_copies: weakref.WeakSet[Module] = weakref.WeakSet()  # those that get_params() was called on


def check_no_sync_batch_norm(module: Module) -> None:
    nodes = json.loads(module.symbol.tojson())["nodes"]
    for node in nodes:
        is_frozen = node.get("attrs", {}).get("use_global_stats") in ("True", "true", "1")
        if node["op"] == "_contrib_SyncBatchNorm" and not is_frozen:
            raise NotImplementedError(
                f"{node['name']} is a SyncBatchNorm, which sees only its own rank's batch in a "
                "Module. Use mx.sym.BatchNorm, or Gluon's contrib.nn.SyncBatchNorm."
            )


def wrap_the_optimizer(module: Module) -> None:
    updater = module._kvstore._updater if module._update_on_kvstore else module._updater
    module._optimizer = updater.optimizer = DistributedOptimizer(module._optimizer)


@around(Module, "init_optimizer")
def wrap_an_optimizer_given_by_name(
    original: Callable,
    module: Module,
    kvstore: Any = "local",
    optimizer: Any = "sgd",
    *args: Any,
    **kwargs: Any,
) -> None:
    earlier = module._optimizer
    original(module, kvstore, optimizer, *args, **kwargs)
    if module._optimizer is earlier:  # fit() always passes one, which a ready module ignores
        return
    has_peers = mpi_ops.is_initialized() and mpi_ops.size() > 1
    mxnet_averages = "dist" in str(getattr(kvstore, "type", kvstore))
    if isinstance(optimizer, str) and has_peers and not mxnet_averages:
        wrap_the_optimizer(module)
    if has_peers and isinstance(module._optimizer, DistributedOptimizer):
        check_no_sync_batch_norm(module)


@around(Module, "get_params")
def note_the_copies(original: Callable, module: Module) -> Any:
    with_copies.add(module)
    return original(module)


def copy_back(arrays: Iterable[NDArray]) -> None:
    """Gives each module the new values of those arrays that its get_params() returned."""
    changed = {id(array) for array in arrays}
    for module in with_copies:
        if not module.binded or module._params_dirty:  # it has trained since
            continue
        weights = {name: each for name, each in module._arg_params.items() if id(each) in changed}
        states = {name: each for name, each in module._aux_params.items() if id(each) in changed}
        module._exec_group.set_params(weights, states)
