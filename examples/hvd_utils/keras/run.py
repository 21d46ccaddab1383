"""A run whose checkpoint is a Keras weights file."""

from __future__ import annotations

import contextlib
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_utils import ranks
from hvd_utils.formats import check_same_optimizer
from hvd_utils.keras import files, training
from hvd_utils.keras.callbacks import YourCallbacks
from hvd_utils.keras.metrics import assign, pooled_sums, results_of, with_prefix
from hvd_utils.keras.schedule import Schedule
from hvd_utils.metrics import plain
from hvd_utils.run import BaseRun


class Run(BaseRun):
    """`state` names all that is saved and restored: "model", "schedule", "callbacks" and others.

    The model is compiled, and brings its optimizer. The others are variables, or objects that hold
    some, such as a second model. They start from rank 0's values.
    """

    SUFFIX = ".weights.h5"

    def __init__(
        self,
        args: Namespace,
        state: dict,
        steps_per_epoch: int,
        about: dict,
        monitor: str,
        mode: str,
    ):
        others = {name: each for name, each in state.items() if each is not None}
        self.model: keras.Model = others.pop("model")
        self.schedule: Schedule = others.pop("schedule")
        self.callbacks = YourCallbacks(others.pop("callbacks", []))
        self.others = {name: variables_of(name, each) for name, each in others.items()}
        self.models = {name: each for name, each in state.items() if isinstance(each, keras.Layer)}
        if self.model.steps_per_execution != 1:
            sys.exit("Leave steps_per_execution at 1. The script counts and schedules every step.")
        if not self.model.optimizer.built:  # it creates its state, to be loaded and broadcast
            self.model.optimizer.build(self.model.trainable_variables)
        self.seeds = training.Seeds(list(self.models.values()))
        self.architecture = files.architecture_of(self.model)
        self.logs: dict = {}  # of the latest step
        super().__init__(args, steps_per_epoch, about, monitor, mode)

    # ---- The checkpoint ----
    def write(self, record: dict) -> None:
        record = record | {
            "rates": self.schedule.state_dict(),
            "callbacks": self.callbacks.remember(),
            "architecture": self.architecture,
        }
        files.save_checkpoint(self.model, record, self.other_values(), self.path)

    def read(self) -> dict:
        saved = files.read_record(self.path)
        self.check_saved(saved)
        if "rates" in saved:
            ours = self.schedule.state_dict()["optimizer"]
            check_same_optimizer(saved["rates"]["optimizer"], ours)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # Keras only warns when it skips some state
            self.model.load_weights(self.path)
        for name, variables in self.others.items():
            values = files.read_arrays(self.path, name)
            if not values:
                ranks.log(f"The checkpoint has no {name}, so that starts afresh.")
            elif len(values) != len(variables):
                raise ValueError(f"its {name} has {len(values)} variables, not {len(variables)}")
            assign(variables, values)
        saved.pop("architecture", None)
        return saved

    def restore(self, saved: dict) -> None:
        self.schedule.load_state_dict(saved.get("rates", {}))
        self.callbacks.memory = saved.get("callbacks", {})
        self.earlier: dict = saved.get("epoch_so_far", {})  # Keras's metrics, before a resume
        if self.others:
            self.assign_others(ranks.on_rank_0(self.other_values, "state"))

    def other_values(self) -> dict[str, list[np.ndarray]]:
        return {name: [each.numpy() for each in them] for name, them in self.others.items()}

    def assign_others(self, values: dict[str, list[np.ndarray]]) -> None:
        for name, variables in self.others.items():
            assign(variables, values[name])

    def save(self, **more: dict) -> None:
        if "position" in more:
            more["epoch_so_far"] = plain(self.epoch_so_far())
        super().save(**more)

    def weights(self) -> Iterable[np.ndarray]:
        return training.weights_of(self.model)

    def average_statistics(self) -> None:
        for name, model in self.models.items():
            training.average_statistics(model, name)

    # ---- An epoch ----
    @contextlib.contextmanager
    def beginning_epoch(self) -> Iterator[None]:
        """A resumed epoch begins a second time. What callbacks change then is changed already."""
        if self.earlier:
            rates = self.schedule.state_dict()
            values = self.other_values()
            yield
            self.schedule.load_state_dict(rates)
            self.assign_others(values)
        else:
            yield
        self.first_step = self.step
        self.begin_training()

    def seed(self, seed: int) -> None:
        self.seeds.reset(seed)

    def begin_step(self) -> None:
        self.schedule.before_step(self.progress)
        super().begin_step()

    def learning_rates(self) -> list[float]:
        return [self.schedule.used]

    def note_logs(self, logs: dict) -> None:
        """Keras's metrics add themselves up. A train_step of your own may return other values."""
        if not self.logs:
            self.tracked = set(self.model.get_metrics_result())
        self.logs = logs
        self.add(**{name: value for name, value in logs.items() if name not in self.tracked})

    def metrics_so_far(self) -> dict:
        return with_prefix("train_", plain(self.logs) | super().metrics_so_far())

    def epoch_so_far(self) -> dict:
        """Keras's metrics over all ranks, with the steps before a resume."""
        if self.step == self.first_step:
            return self.earlier
        sums = pooled_sums(self.model, self.earlier.get("sums", ()))
        return {"sums": sums, "results": results_of(self.model, sums)}

    def end_training(self) -> dict:
        others = super().end_training()
        results = self.epoch_so_far()["results"]
        self.earlier = {}
        return results | others


def variables_of(name: str, holder: Any) -> list:
    if isinstance(holder, (keras.Variable, tf.Variable)):
        return [holder]
    variables = getattr(holder, "weights", None) or getattr(holder, "variables", None)
    if not variables:
        raise TypeError(f"{name} must be a variable, or hold some. Build a model before the Run.")
    return list(variables)
