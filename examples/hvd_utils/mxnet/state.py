"""Finds the arrays of models and optimizers by name. MXNet's own way to save them is a pickle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, ParameterDict
from mxnet.module import Module
from mxnet.ndarray import NDArray
from mxnet.optimizer import Updater


def entries_of(holder: Any) -> dict:
    """The arrays of a block or a module, or the arrays and plain values of a dictionary."""
    if isinstance(holder, Module):
        mx.nd.waitall()  # get_params does not wait for the pass that updates BatchNorm's statistics
        weights, statistics = holder.get_params()
        return weights | statistics
    if isinstance(holder, Block):
        holder = holder.collect_params()
    if not isinstance(holder, (dict, ParameterDict)):
        raise TypeError(f"Cannot save a {type(holder).__name__}. Use a block, a module or a dict.")
    return {
        key: each.data() if isinstance(each, Parameter) else each for key, each in holder.items()
    }


def weights_of(model: Block | Module) -> Iterator[np.ndarray]:
    for _, array in sorted(entries_of(model).items()):
        yield array.asnumpy()


def load_entries(holder: Any, entries: dict, device: mx.Context) -> None:
    """Arrays change in place. A dictionary also gets the entries that it does not have yet."""
    present = entries_of(holder)
    for key, value in entries.items():
        if isinstance(present.get(key), NDArray):
            value.copyto(present[key])
        elif isinstance(holder, dict):
            holder[key] = value.as_in_context(device) if isinstance(value, NDArray) else value
    refresh(holder)


def refresh(holder: Any) -> None:
    """A module computes with copies of the arrays that it shows."""
    if isinstance(holder, Module):
        holder.set_params(*holder.get_params())


def average_statistics(holder: Any, prefix: str) -> None:
    """BatchNorm's running statistics have no gradients, so they need their own average."""
    if isinstance(holder, Module):
        names = holder.symbol.list_auxiliary_states()
    elif isinstance(holder, Block):
        names = list(holder.collect_params(".*running_(mean|var)"))
    else:
        return
    arrays = entries_of(holder)
    for name in names:
        hvd.allreduce_(arrays[name], name=f"{prefix}/{name}")
    refresh(holder)


def optimizer_state(updater: Updater, index: int, name: str, weight: NDArray) -> dict[str, NDArray]:
    """The optimizer's arrays for one weight, which it knows by its index."""
    if index not in updater.states:  # MXNet would not create them until the first step
        updater.states[index] = updater.optimizer.create_state_multi_precision(index, weight)
        updater.states_synced[index] = True
    slots = enumerate(flattened(updater.states[index]))
    return {f"{name}:{slot}": array for slot, array in slots if array is not None}


def flattened(state: Any) -> Iterator[NDArray | None]:
    if isinstance(state, (tuple, list)):
        for part in state:
            yield from flattened(part)
    else:
        yield state
