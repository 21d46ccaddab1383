"""The arguments of DistributedOptimizer, checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from horovod.torch.mpi_ops import Adasum, Average, global_process_set, rocm_built, size


@dataclass
class Settings:
    names: dict[torch.Tensor, str]
    compression: Any
    backward_passes_per_step: int
    op: int
    gradient_predivide_factor: float
    groups: int | list[list[torch.Tensor]] | None
    sparse_as_dense: bool
    process_set: Any

    def __post_init__(self) -> None:
        if self.gradient_predivide_factor != 1.0 and (self.op != Average or rocm_built()):
            raise ValueError("gradient_predivide_factor needs op=hvd.Average, and no ROCm.")
        if self.backward_passes_per_step < 1:
            raise ValueError("backward_passes_per_step must be at least 1.")
        if self.op == Adasum and size() > 1 and self.process_set != global_process_set:
            raise NotImplementedError("Adasum works on all ranks, and not on a process set.")
        check_groups(self.groups)

    def named(self, optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, str]:
        """The optimizer's parameters. One that was given no name is named by its place."""
        return {
            parameter: self.names.get(parameter) or f"allreduce.noname.{number}.{index}"
            for number, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
        }


def check_groups(groups: Any) -> None:
    if not isinstance(groups, list):
        if groups is not None and groups < 1:
            raise ValueError("groups must be a number from 1, or a list of lists of parameters.")
        return
    members = [member for group in groups for member in group]
    if not all(map(torch.is_tensor, members)):
        raise ValueError("groups may hold only tensors.")
    if len(set(members)) < len(members):
        raise ValueError("groups holds a parameter twice.")


def checked_names(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[Any] | None
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("named_parameters takes (name, parameter), as model.named_parameters().")
    repeated = [name for name, uses in Counter(name for name, _ in pairs).items() if uses > 1]
    if repeated:
        raise ValueError(
            f"named_parameters repeats the names {', '.join(repeated)}. "
            "For several models, give each a prefix: model.named_parameters(prefix='encoder')."
        )
    names = {parameter: name for name, parameter in pairs}
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            if parameter not in names:
                raise ValueError(
                    f"named_parameters lacks parameter {index} of the optimizer's group {number}. "
                    "Name all that the optimizer holds, or leave out named_parameters."
                )
    return names
