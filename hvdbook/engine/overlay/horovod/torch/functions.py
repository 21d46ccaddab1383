"""Sends parameters, optimizer state and Python objects between ranks."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from horovod.common import _objects
from horovod.torch import _extra_state, mpi_ops


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Gives every rank the root's values, in place.

    Arguments:
        params: model.state_dict(), model.named_parameters() or model.parameters().
        root_rank: the rank whose values all get.
    """
    if isinstance(params, Mapping):
        params = sorted(params.items())
    elif torch.is_tensor(params) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dictionary or a list, and is a {type(params)}.")
    pairs = [each if isinstance(each, tuple) else (None, each) for each in params]
    extras = [pair for pair in pairs if _extra_state.is_extra(*pair)]
    if extras:
        _extra_state.check_digests(allgather_object(_extra_state.digests(extras), "extra_state"))
    tensors = [pair for pair in pairs if not _extra_state.is_extra(*pair)]
    handles = [mpi_ops.broadcast_async_(tensor, root_rank, name) for name, tensor in tensors]
    for handle in handles:
        mpi_ops.synchronize(handle)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank the state and the options of the root's optimizer. No weight moves.

    Arguments:
        optimizer: wrapped or not. Its state may be empty on any rank.
        root_rank: the rank whose state all get.
        model: is not needed.
    """
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in groups]
    everyones = allgather_object(shapes, name="optimizer_shapes")
    if any(each != shapes for each in everyones):
        raise ValueError(
            "The ranks' optimizers hold different parameters, or hold them in a different order. "
            "Give all the same groups, as lists and not as sets, before the broadcast."
        )

    tensors: list[torch.Tensor] = []
    outline = io.BytesIO()
    if mpi_ops.rank() == root_rank:
        options = [{key: group[key] for key in group if key != "params"} for group in groups]
        OutlineWriter(outline, parameters, tensors).dump((options, dict(optimizer.state)))
    received = broadcast_object(outline.getvalue(), root_rank, name="optimizer_state")
    if mpi_ops.rank() != root_rank:
        options, state = OutlineReader(io.BytesIO(received), parameters, tensors).load()
        for group, its_options in zip(groups, options):
            group.update(its_options)
        optimizer.state.clear()
        optimizer.state.update(state)
    named = [(f"optimizer_state.{number}", tensor) for number, tensor in enumerate(tensors)]
    broadcast_parameters(named, root_rank)


class OutlineWriter(cloudpickle.Pickler):
    """Pickles all but the values of tensors. It lists those, to be sent as they are."""

    def __init__(self, file: io.BytesIO, parameters: list, tensors: list) -> None:
        super().__init__(file)
        self.indices = {parameter: index for index, parameter in enumerate(parameters)}
        self.on_device = {parameter.device: index for parameter, index in self.indices.items()}
        self.tensors = tensors

    def persistent_id(self, obj: Any) -> tuple | None:
        if not torch.is_tensor(obj) or obj.layout != torch.strided:
            return None
        if obj in self.indices:
            return "parameter", self.indices[obj]
        self.tensors.append(obj)
        # Another rank has another GPU, so a device is told by a parameter that lies on it.
        neighbour = self.on_device.get(obj.device)
        stride = torch.empty_like(obj, device="meta").stride()
        return "tensor", neighbour, stride, obj.shape, obj.dtype


class OutlineReader(pickle.Unpickler):
    """Makes an empty tensor for each that the writer has left out, and lists it."""

    def __init__(self, file: io.BytesIO, parameters: list, tensors: list) -> None:
        super().__init__(file)
        self.parameters = parameters
        self.tensors = tensors

    def persistent_load(self, description: tuple) -> torch.Tensor:
        kind, index, *layout = description
        if kind == "parameter":
            return self.parameters[index]
        stride, shape, dtype = layout
        device = "cpu" if index is None else self.parameters[index].device
        self.tensors.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
        return self.tensors[-1]


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: Any = mpi_ops.global_process_set,
) -> Any:
    """Returns the root's object on every rank. It may be of any size.

    Arguments:
        obj: on the root, anything that can be pickled. The other ranks' is ignored.
        root_rank: the rank whose object all get.
        name: a name for the collective.
        process_set: the ranks that take part.
    """

    def broadcast(chunk: np.ndarray, its_name: str) -> np.ndarray:
        tensor = torch.from_numpy(chunk.copy())
        return mpi_ops.broadcast_(tensor, root_rank, its_name, process_set).numpy()

    return _objects.broadcast(obj, mpi_ops.rank() == root_rank, broadcast, name)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns the objects of all ranks, in the order of the ranks.

    Arguments:
        obj: anything that can be pickled.
        name: a name for the collective.
    """

    def allgather(chunk: np.ndarray, its_name: str) -> np.ndarray:
        return mpi_ops.allgather(torch.from_numpy(chunk), its_name).numpy()

    return _objects.allgather(obj, allgather, name)
