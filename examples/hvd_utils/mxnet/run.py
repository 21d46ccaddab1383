"""A run whose checkpoint is a .params file. Gluon and Module each have a subclass."""

from __future__ import annotations

import copy
import json
import random
from abc import abstractmethod
from argparse import Namespace
from collections.abc import Iterable
from functools import partial

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvd_utils import ranks
from hvd_utils.formats import check_same_optimizer
from hvd_utils.mxnet.files import on_cpu, plain_values, read_checkpoint, shapes, write_checkpoint
from hvd_utils.mxnet.schedule import Schedule
from hvd_utils.mxnet.state import average_statistics, entries_of, load_entries, weights_of
from hvd_utils.run import BaseRun

RESERVED = {"format", "about", "metrics", "best", "position", "rates", "symbol", "objects"}


class MXNetRun(BaseRun):
    """`state` names all that is saved and restored: "model", "optimizer", "schedule" and others.

    Each of the others is a block, a module, or a dictionary of arrays and plain values. They start
    from rank 0's values.
    """

    SUFFIX = ".params"

    def __init__(
        self,
        args: Namespace,
        state: dict,
        steps_per_epoch: int,
        about: dict,
        monitor: str,
        mode: str,
    ):
        self.others = {name: each for name, each in state.items() if each is not None}
        self.model = self.others.pop("model")
        self.optimizer = self.others.pop("optimizer")
        self.schedule: Schedule = self.others.pop("schedule")
        for name, other in self.others.items():
            check_can_be_saved(name, entries_of(other))
        super().__init__(args, steps_per_epoch, about, monitor, mode)

    @abstractmethod
    def optimizer_arrays(self) -> dict[str, NDArray]:
        """The optimizer's state, such as its momentum."""

    @abstractmethod
    def symbol(self) -> mx.sym.Symbol | None:
        """The model's graph, with which another program can use the weights."""

    @abstractmethod
    def device(self) -> mx.Context:
        """Where the model computes."""

    def write(self, record: dict) -> None:
        symbol = self.symbol()
        graph = None if symbol is None else symbol.tojson()
        record = record | {"rates": self.schedule.state_dict(), "symbol": graph}
        arrays = entries_of(self.model) | self.optimizer_arrays()
        objects = {name: entries_of(other) for name, other in self.others.items()}
        write_checkpoint(self.path, arrays, record, objects)

    def read(self) -> dict:
        saved = read_checkpoint(self.path)
        self.check_saved(saved)
        if "rates" in saved:
            check_same_optimizer(
                saved["rates"]["optimizer"], type(self.schedule.optimizer).__name__
            )
        for name, holder in (("model", self.model), ("optimizer", self.optimizer_arrays())):
            if shapes(saved[name]) != shapes(entries_of(holder)):
                raise ValueError("it was saved with a different model, optimizer or --momentum")
            load_entries(holder, saved.pop(name), self.device())
        for name, other in self.others.items():
            ours = shapes(entries_of(other))
            if saved.get(name) and not ours.items() <= shapes(saved[name]).items():
                raise ValueError(f"it was saved with a different {name}")
        return saved

    def restore(self, saved: dict) -> None:
        self.schedule.load_state_dict({"updates": self.updates} | saved.get("rates", {}))
        hvd.broadcast_parameters(self.optimizer_arrays(), root_rank=0)
        for name, other in self.others.items():
            entries = saved.get(name)
            if not entries:
                entries = ranks.on_rank_0(partial(first_entries, other), "first state")
                if saved and entries:
                    ranks.log(f"The checkpoint has no {name}, so that starts afresh.")
            load_entries(other, entries, self.device())

    def weights(self) -> Iterable[np.ndarray]:
        return weights_of(self.model)

    def average_statistics(self) -> None:
        for name, holder in {"model": self.model, **self.others}.items():
            average_statistics(holder, name)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        mx.random.seed(seed)  # the engine queues this behind the draws of the last step

    def learning_rates(self) -> list[float]:
        return [self.schedule.next_rate()]

    def begin_step(self) -> None:
        self.schedule.move_to(self.progress)
        super().begin_step()

    def end_step(self) -> None:
        self.means.local()  # this waits for the loss, or Python would queue steps without end
        super().end_step()


def first_entries(holder: object) -> dict:
    """A copy, because MXNet warns when an array is loaded into itself."""
    return copy.deepcopy(on_cpu(entries_of(holder)))


def check_can_be_saved(name: str, entries: dict) -> None:
    """Find out now, and not after an epoch."""
    if name in RESERVED:
        raise ValueError(f"The checkpoint has a {name!r} of its own. Choose another name.")
    message = f"{name} must hold only MXNet's arrays and plain values, with strings as its keys."
    if not all(isinstance(key, str) for key in entries):
        raise TypeError(message)
    try:
        json.dumps(plain_values(entries))
    except TypeError as error:
        raise TypeError(message) from error
