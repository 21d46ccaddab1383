"""Joins model.fit to a Run, and makes a script's own callbacks safe on many ranks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import keras

from hvd_utils import ranks
from hvd_utils.keras.metrics import with_prefix

if TYPE_CHECKING:
    from hvd_utils.keras.run import Run

WRITERS = (
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.TensorBoard,
    keras.callbacks.CSVLogger,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
)
MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")


class YourCallbacks:
    """The callbacks that this rank runs, and what they have to remember across a resume."""

    def __init__(self, callbacks: Iterable[keras.callbacks.Callback]):
        self.by_name = {}
        self.memory: dict = {}
        for position, callback in enumerate(callbacks):
            if ranks.rank() == 0 or not isinstance(callback, WRITERS):
                metric = getattr(callback, "monitor", "")
                if getattr(callback, "mode", None) == "auto":
                    callback.mode = mode_of(metric)
                self.by_name[f"{position} {type(callback).__name__} {metric}"] = callback

    def remember(self) -> dict:
        for name, callback in self.by_name.items():
            values = {key: getattr(callback, key, None) for key in MEMORY}
            self.memory[name] = {
                key: value for key, value in values.items() if type(value) in (int, float)
            }
        return self.memory

    def recall(self) -> None:
        for name, callback in self.by_name.items():
            vars(callback).update(self.memory.get(name, {}))


def mode_of(metric: str) -> str:
    """Keras knows which way is better only for the metrics that were given to compile."""
    if metric.endswith(("accuracy", "top5")):
        return "max"
    return "min" if metric.endswith("loss") else "auto"


class RunCallback(keras.callbacks.CallbackList):
    """Takes a Run through the epochs of model.fit, and calls the script's callbacks in between.

    After each epoch, `evaluate` returns the validation metrics, which must be those of all ranks.
    """

    def __init__(self, run: Run, evaluate: Callable[[], dict]):
        super().__init__(list(run.callbacks.by_name.values()))
        self.run = run
        self.evaluate = evaluate
        self.wants_to_stop = False
        self.exit_code: str | int | None = None
        self.skipping = contextlib.ExitStack()

    def on_train_begin(self, logs: dict | None = None) -> None:
        super().on_train_begin(logs)
        self.run.callbacks.recall()  # they have just reset themselves

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        with self.run.beginning_epoch():
            super().on_epoch_begin(epoch, logs)
        self.training: dict | None = None
        if self.run.first_step:
            self.skipping.enter_context(skipping_steps(self.model))

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        if batch >= self.run.first_step and not self.exit_code:
            self.skipping.close()
            super().on_train_batch_begin(batch, logs)
            self.run.begin_step()

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        if self.exit_code:
            return
        try:
            if batch >= self.run.first_step:
                self.end_step(batch, logs)
            if batch + 1 == self.run.steps_per_epoch:
                self.training = self.run.end_training()
        except SystemExit as stop:
            if not stop.code:
                raise
            # After an exit in mid-epoch, TensorFlow would print errors about the data set.
            self.exit_code = stop.code
            self.skipping.close()
            self.skipping.enter_context(skipping_steps(self.model))

    def end_step(self, batch: int, logs: dict) -> None:
        self.run.schedule.after_step()
        self.run.note_logs(logs)
        for callback in self.callbacks:  # a CallbackList might call them later, in a thread
            callback.on_train_batch_end(batch, logs)
        if self.model.stop_training:  # a rank that stopped alone would leave the others waiting
            self.wants_to_stop = True
            self.model.stop_training = False
        self.run.end_step()

    def on_epoch_end(self, epoch: int, logs: dict) -> None:
        self.skipping.close()
        if self.exit_code:
            sys.exit(self.exit_code)
        if self.training is None:
            sys.exit(f"The data ran out after step {self.run.step} of epoch {epoch + 1}.")
        speed = {"images_per_second": self.training.pop("images_per_second")}
        values = with_prefix("train_", self.training) | speed | self.evaluate()
        self.run.check_validation(values)
        # All ranks' callbacks see the same metrics, so they make the same decisions.
        logs.update(self.training | values | self.run.rate_metrics())
        logs.update(step=self.run.updates, world_size=ranks.size())
        super().on_epoch_end(epoch, logs)
        votes = ranks.gather(self.wants_to_stop or bool(self.model.stop_training), "stop early")
        self.model.stop_training = any(votes)
        self.run.end_epoch(values)


@contextlib.contextmanager
def skipping_steps(model: keras.Model) -> Iterator[None]:
    """fit goes through whole epochs, so the steps before a resume or after an exit do nothing."""
    train_function = model.train_function
    model.train_function = lambda batches: {}
    model.get_metrics_result = lambda: {}  # the first real step builds the metrics
    try:
        yield
    finally:
        model.train_function = train_function
        del model.get_metrics_result
