"""Adasum combines the steps that the ranks' optimizers take, and not their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from horovod.torch import mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._tracker import take_over


class Adasum:
    def __init__(self, settings: Settings, names: dict[torch.Tensor, str]) -> None:
        self.settings = settings
        self.trained: dict[torch.Tensor, str] = {}
        take_over(names, None)
        self.track(names)

    def track(self, names: dict[torch.Tensor, str]) -> None:
        """One that is frozen later stays, as a script may freeze it on some ranks only."""
        for parameter, name in names.items():
            if parameter.requires_grad:
                self.trained[parameter] = name

    def step(self, own_step: Callable[[], Any]) -> Any:
        before = {parameter: parameter.detach().clone() for parameter in self.trained}
        loss = own_step()
        compression = self.settings.compression
        with torch.no_grad():
            started = []
            for parameter, name in self.trained.items():
                change, context = compression.compress(parameter - before[parameter])
                handle = mpi_ops.allreduce_async_(change, name=name, op=mpi_ops.Adasum)
                started.append((parameter, handle, context))
            for parameter, handle, context in started:
                change = compression.decompress(mpi_ops.synchronize(handle), context)
                parameter.copy_(before[parameter] + change)
        return loss
