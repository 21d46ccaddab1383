"""A run whose checkpoint is a torch.save file."""

from __future__ import annotations

import io
import multiprocessing
import pickle
import random
from argparse import Namespace
from collections.abc import Iterable, Iterator
from numbers import Real

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from hvd_utils import ranks
from hvd_utils.formats import check_same_optimizer
from hvd_utils.metrics import plain
from hvd_utils.pytorch import schedulers, training
from hvd_utils.pytorch.files import kinds_of_layers, load_safely, read_torch, save_torch
from hvd_utils.pytorch.workers import worker_context
from hvd_utils.run import BaseRun, Batch

RESERVED = {"format", "about", "metrics", "best", "position", "rates", "layers"}


class Run(BaseRun):
    """`state` names all that is saved and restored: "model", "optimizer" and any others.

    The others need state_dict and load_state_dict, and start from rank 0's values. A LambdaLR named
    "schedule" steps with the optimizer, and a "scheduler" sets its base rates.
    """

    SUFFIX = ".pt"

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
        self.model: nn.Module = self.others.pop("model")
        self.optimizer: Optimizer = self.others.pop("optimizer")
        self.schedule = None
        self.scheduler = None
        if isinstance(state.get("schedule"), LambdaLR):
            self.schedule = self.others.pop("schedule")
            self.scheduler = self.others.pop("scheduler", None)
            schedulers.refuse_lost_changes(self.schedule)
        self.first_settings = settings_of(self.optimizer)
        super().__init__(args, steps_per_epoch, about, monitor, mode)

    def write(self, record: dict) -> None:
        content = record | {name: each.state_dict() for name, each in self.others.items()}
        content["model"] = self.model.state_dict()
        content["layers"] = kinds_of_layers(self.model)
        content["optimizer"] = self.optimizer.state_dict()["state"]
        content["rates"] = {
            "optimizer": optimizer_name(self.optimizer),
            "changed": self.changed_settings(),
        }
        if self.schedule:
            content["rates"] |= schedulers.rates_state(self.schedule, self.scheduler)
        save_torch(content, self.path, checksum=True)

    def changed_settings(self) -> list[dict]:
        """What training has changed, such as OneCycleLR's momentum. The rest follows the flags."""
        return [
            {name: value for name, value in now.items() if value != first.get(name)}
            for now, first in zip(settings_of(self.optimizer), self.first_settings)
        ]

    def read(self) -> dict:
        saved = read_torch(self.path)
        self.check_saved(saved)
        self.model.load_state_dict(saved.pop("model"))
        return saved

    def restore(self, saved: dict) -> None:
        rates = saved.get("rates", {})
        if rates:
            check_same_optimizer(rates["optimizer"], optimizer_name(self.optimizer))
        training.restore_optimizer(self.optimizer, saved.get("optimizer"))
        for group, changed in zip(self.optimizer.param_groups, rates.get("changed", [])):
            group.update(changed)
        if self.schedule:
            step = self.epoch * self.steps_per_epoch + self.step
            state = rates if "shares" in rates else None
            schedulers.restore_rates(self.schedule, self.scheduler, state, step)
        for name in self.others:
            self.restore_other(name, saved)

    def restore_other(self, name: str, saved: dict) -> None:
        other = self.others[name]
        state = saved.get(name)
        rates = saved.get("rates", {})
        if not state and rates.get("scheduler") == type(other).__name__:
            # This scheduler used to be in build_scheduler, so it takes its steps again.
            schedulers.set_rates(self.optimizer, [each["lr"] for each in self.first_settings])
            schedulers.replay(other.step, rates["scheduler_steps"])
            return
        if not state:
            state = ranks.on_rank_0(lambda: self.first_state(name), "first state")
            if saved and state:
                ranks.log(f"The checkpoint has no {name}, so that starts afresh.")
        other.load_state_dict(state)

    def first_state(self, name: str) -> dict:
        """Take the state through a file now, so that no run writes what it cannot read again."""
        if name in RESERVED:
            raise ValueError(f"The checkpoint has a {name!r} of its own. Choose another name.")
        file = io.BytesIO()
        torch.save(self.others[name].state_dict(), file)
        file.seek(0)
        try:
            return load_safely(file)
        except pickle.UnpicklingError as error:
            message = f"The state_dict of {name} must hold only tensors and plain values."
            raise TypeError(message) from error

    def weights(self) -> Iterable[np.ndarray]:
        return training.weights_of(self.model)

    def average_statistics(self) -> None:
        for each in (self.model, *self.others.values()):
            if isinstance(each, nn.Module):
                training.average_statistics(each)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow for every step
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)

    def learning_rates(self) -> list[float]:
        return schedulers.rates_of(self.optimizer)

    def steps(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        if isinstance(batches, DataLoader) and batches.num_workers:
            context = batches.multiprocessing_context or multiprocessing.get_context()
            batches.multiprocessing_context = worker_context(context.get_start_method())
        return super().steps(batches)


def settings_of(optimizer: Optimizer) -> list[dict]:
    """Each parameter group's numbers, such as its learning rate."""
    return [
        {name: plain(value) for name, value in group.items() if isinstance(value, (Real, tuple))}
        for group in optimizer.param_groups
    ]


def optimizer_name(optimizer: Optimizer) -> str:
    """The name of the PyTorch optimizer class under any wrapper."""
    classes = type(optimizer).__mro__
    return next(each.__name__ for each in classes if each.__module__.startswith("torch."))
