"""What the callbacks do. Their public classes add Keras's base class, and their documentation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from horovod._keras import _metrics
from horovod.tensorflow import _models, mpi_ops
from horovod.tensorflow._wire import as_tf
from horovod.tensorflow.functions import allgather_object, broadcast_variables

RATES_SHOWN = 10


def session() -> Any:
    """Keras 2 has one where eager execution is turned off."""
    return None if tf.executing_eagerly() else tf.compat.v1.keras.backend.get_session()


def number_in(value: Any) -> float:
    return float(session().run(value) if session() and tf.is_tensor(value) else value)


class Callback:
    model: Any
    params: dict


class BroadcastGlobalVariablesCallbackImpl(Callback):
    def __init__(self, backend: Any, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local: set[Any] = set()
        self._weights_sent = -1

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable out of the broadcast."""
        self._local.add(as_tf(var).ref())

    def _weights(self) -> list:
        return _models.shared_weights(self.model, self._local)

    def _broadcast(self) -> None:
        with tf.device(self.device):
            _models.broadcast_model(self.model, self.root_rank, self._local)
        self._weights_sent = len(self._weights())

    def on_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        # Not at the start of training, when another callback may still load weights on the root.
        if not self.broadcast_done and not session() and _models.shapes_agree(self._weights()):
            self._broadcast()

    def on_batch_end(self, batch: int, logs: dict | None = None) -> None:
        if self.broadcast_done:
            return
        if session():
            with tf.device(self.device):
                session().run(broadcast_variables(tf.compat.v1.global_variables(), self.root_rank))
        elif any(allgather_object(len(self._weights()) != self._weights_sent)):
            self._broadcast()  # the first step has built the model
        else:  # a layer may have set its weights from its first batch
            with tf.device(self.device):
                broadcast_variables(self._weights(), self.root_rank)
        self.broadcast_done = True


class MetricAverageCallbackImpl(Callback):
    def __init__(self, backend: Any, device: str = "") -> None:
        super().__init__()
        self.device = device
        self._training_state: list | None = None

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self._training_state = None

    def on_test_begin(self, logs: dict | None = None) -> None:
        if not session():  # validation is about to reset the metrics
            self._training_state = _metrics.state_of(self.model)

    def _pooled(self, logs: dict) -> dict:
        current = _metrics.state_of(self.model) if self.model else []
        states = {"": current}
        if self._training_state is not None:
            states = {"": self._training_state, "val_": current}
        everyones = allgather_object(states, name="metrics.states")
        pooled: dict = {}
        for prefix, mine in states.items():
            theirs = [each[prefix] for each in everyones if prefix in each]
            pooled |= _metrics.pooled(self.model, logs, prefix, mine, theirs)
        return pooled

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        """A metric that only some ranks have, as when one validates, is averaged over those."""
        logs = {} if logs is None else logs
        arrays = {name: np.asarray(value) for name, value in logs.items()}
        mine = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
        with tf.device(self.device):
            if not session():
                mine |= self._pooled(mine)
            everyones = allgather_object(mine, session(), name="metrics")
        for name in dict.fromkeys(name for metrics in everyones for name in metrics):
            values = [metrics[name] for metrics in everyones if name in metrics]
            mean = np.mean(values, axis=0, dtype=np.float64)
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallbackImpl(Callback):
    def __init__(
        self,
        backend: Any,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("Give initial_lr, the learning rate that the multiplier applies to.")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch: Any = steps_per_epoch
        self.current_epoch = 0
        self._momentum_to_restore: float | None = None
        self._is_first_batch = True
        self._has_rates_to_print = not callable(multiplier)

    @property
    def _optimizer(self) -> Any:
        return getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)

    def on_train_begin(self, logs: dict | None = None) -> None:
        if self._has_rates_to_print and mpi_ops.rank() == 0:
            self._print_the_rates()
        self._has_rates_to_print = False
        if self.staircase or self.steps_per_epoch:
            return
        samples, batch_size = self.params.get("samples"), self.params.get("batch_size")
        counted = samples // batch_size if samples and batch_size else None
        self.steps_per_epoch = self.params.get("steps") or counted
        if not self.steps_per_epoch:
            raise ValueError(
                f"Keras does not know the length of an epoch. Give {type(self).__name__} "
                "or fit() the argument steps_per_epoch."
            )

    def _print_the_rates(self) -> None:
        """A constant multiplier compounds, which its name does not suggest."""
        first = math.ceil(self.start_epoch)
        ends = [end for end in (self.end_epoch, self.params.get("epochs")) if end is not None]
        epochs = range(first, math.ceil(min(ends, default=first + RATES_SHOWN)))
        rates = [f"{self.initial_lr * self.multiplier(epoch):g}" for epoch in epochs]
        if len(rates) > RATES_SHOWN:
            rates[RATES_SHOWN - 1 : -1] = ["..."]
        if rates:
            print(
                f"{type(self).__name__} applies its multiplier once more in each epoch. "
                f"The learning rates of epochs {first + 1} to {epochs.stop}: {', '.join(rates)}"
            )

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self.current_epoch = epoch
        self._is_first_batch = True  # which is not batch 0 in an epoch that resumes

    def on_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._adjust_learning_rate(epoch + batch / self.steps_per_epoch)
        elif self._is_first_batch:
            self._adjust_learning_rate(epoch)
        self._is_first_batch = False

    def _adjust_learning_rate(self, epoch: float) -> None:
        before = number_in(self._optimizer.learning_rate)
        after = self.initial_lr * self.multiplier(epoch)
        self._optimizer.learning_rate = after
        if self.momentum_correction and before and after != before:
            self._correct_the_momentum(after / before)

    def _correct_the_momentum(self, ratio: float) -> None:
        """Keras's velocity includes the learning rate, so it must follow (Goyal et al., 2017)."""
        optimizer = self._optimizer
        momentum = getattr(optimizer, "momentum", 0)
        if isinstance(momentum, tf.Variable):  # a legacy optimizer's, changed for this one step
            self._momentum_to_restore = number_in(momentum)
            optimizer.momentum = self._momentum_to_restore * ratio
        elif momentum and {"SGD", "RMSprop"} & {each.__name__ for each in type(optimizer).__mro__}:
            velocities = getattr(optimizer, "momentums", None) or getattr(
                optimizer, "_momentums", []
            )
            for velocity in velocities:
                if velocity is not None:
                    velocity.assign(velocity * ratio)

    def on_batch_end(self, batch: int, logs: dict | None = None) -> None:
        if self._momentum_to_restore is not None:
            self._optimizer.momentum = self._momentum_to_restore
            self._momentum_to_restore = None

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        if logs is not None:
            logs["lr"] = number_in(self._optimizer.learning_rate)


class LearningRateWarmupCallbackImpl(LearningRateScheduleCallbackImpl):
    def __init__(
        self,
        backend: Any,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            """From one rank's share of the rate to all of it, which the last step gets."""
            progress = min((epoch + 1 / self.steps_per_epoch) / warmup_epochs, 1)
            share = 1 / mpi_ops.size()
            return share + (1 - share) * progress

        super().__init__(
            backend,
            initial_lr,
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and mpi_ops.rank() == 0:
            rate = number_in(self._optimizer.learning_rate)
            print(f"\nEpoch {epoch + 1}: the warm-up has ended, at a learning rate of {rate:g}.")
