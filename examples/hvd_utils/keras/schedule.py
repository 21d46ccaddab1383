"""Applies a script's schedule on top of the optimizer's own learning rate."""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf

from hvd_utils import ranks
from hvd_utils.momentum import MomentumCorrection


class Schedule:
    """Multiplies the learning rate by `factor(epochs done)`, for one step at a time.

    Between steps, the optimizer holds only the learning rate that you or a callback have set.
    """

    def __init__(self, optimizer: keras.Optimizer, factor: Callable[[float], float]):
        self.optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # without a loss scaler
        self.factor = factor
        self.correction = MomentumCorrection()
        self.first = float(optimizer.learning_rate)
        self.own = self.used = self.first
        self.is_settable = isinstance(optimizer.learning_rate, keras.Variable)
        if not self.is_settable:
            ranks.log(
                "The optimizer has its own schedule, which replaces the script's and the warm-up."
            )

    def before_step(self, epochs: float) -> None:
        self.own = float(self.optimizer.learning_rate)
        self.used = self.own * self.factor(epochs) if self.is_settable else self.own
        if self.used != self.own:
            self.optimizer.learning_rate = self.used
        factor = self.correction.factor(self.used)
        if factor != 1:
            self.scale_momentum(tf.constant(factor))

    def after_step(self) -> None:
        if self.used != self.own:
            self.optimizer.learning_rate = self.own

    @tf.function
    def scale_momentum(self, factor: tf.Tensor) -> None:
        scale_momentum(self.optimizer, factor)

    def state_dict(self) -> dict:
        """The learning rate is saved as a share of the first, so that a new --lr applies later."""
        is_scalable = self.is_settable and self.first
        return {
            "optimizer": type(self.optimizer).__name__,
            "share": float(self.optimizer.learning_rate) / self.first if is_scalable else 1,
            "momentum_rate": self.correction.rate,
        }

    def load_state_dict(self, state: dict) -> None:
        self.correction.rate = state.get("momentum_rate", 0.0)
        if self.is_settable:
            self.optimizer.learning_rate = self.first * state.get("share", 1)


def scale_momentum(optimizer: keras.Optimizer, factor: float | tf.Tensor) -> None:
    """Only SGD keeps the learning rate inside its momentum."""
    if isinstance(optimizer, keras.optimizers.SGD) and optimizer.momentum:
        for momentum in optimizer.momentums:
            momentum.assign(momentum * tf.cast(factor, momentum.dtype))
