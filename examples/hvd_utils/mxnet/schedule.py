"""Multiplies an optimizer's learning rate by a script's factor, such as that of a warm-up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mxnet.optimizer import SGD, Optimizer

from hvd_utils.momentum import MomentumCorrection


class Schedule:
    """`factor` is a function of the epochs that are done. A Run moves the schedule at each step.

    The factor holds only while the optimizer updates the weights. So an lr_scheduler and
    set_learning_rate work as they always do, and see only their own values.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[float], float]):
        self.optimizer = getattr(optimizer, "_optimizer", optimizer)  # inside Horovod's wrapper
        self.factor = factor
        self.first_rate = self.optimizer.lr
        self.correction = MomentumCorrection()
        self.move_to(0)
        self.unscheduled_update = self.optimizer.update_multi_precision
        self.optimizer.update_multi_precision = self.update

    def move_to(self, epoch: float) -> None:
        self.epoch = epoch
        self.settings: dict = {}  # the optimizer's attributes for this step

    def next_rate(self) -> float:
        scheduler = self.optimizer.lr_scheduler
        rate = scheduler(self.optimizer.num_update + 1) if scheduler else self.optimizer.lr
        return rate * self.factor(self.epoch)

    def update(self, *arguments: Any) -> None:
        """MXNet calls this several times in a step, each time for a few of the weights."""
        self.settings = self.settings or self.next_settings()
        attributes = vars(self.optimizer)
        own = {name: attributes[name] for name in self.settings}
        attributes.update(self.settings)
        self.unscheduled_update(*arguments)
        attributes.update(own)

    def next_settings(self) -> dict:
        rate = self.next_rate()
        settings = {"lr": rate, "lr_scheduler": None}
        if isinstance(self.optimizer, SGD):
            settings["momentum"] = self.optimizer.momentum * self.correction.factor(rate)
        return settings

    def state_dict(self) -> dict:
        """The rate is saved as a share of the first one, so that a new --lr applies later."""
        is_set_by_hand = self.optimizer.lr_scheduler is None and self.first_rate
        return {
            "optimizer": type(self.optimizer).__name__,
            "share": float(self.optimizer.lr / self.first_rate) if is_set_by_hand else 1,
            "momentum_rate": float(self.correction.rate),
            "updates": self.optimizer.num_update,
        }

    def load_state_dict(self, state: dict) -> None:
        """Adam and an lr_scheduler go on from the count of updates."""
        self.optimizer.begin_num_update = state["updates"]
        self.optimizer.num_update = state["updates"]
        self.correction.rate = state.get("momentum_rate", 0.0)
        if self.optimizer.lr_scheduler is None:
            self.optimizer.lr = self.first_rate * state.get("share", 1)
