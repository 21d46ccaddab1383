"""A run for Module, which follows the steps that fit() takes."""

from __future__ import annotations

import itertools
import logging
import math
import warnings
from collections.abc import Iterable, Iterator

import mxnet as mx
from mxnet.io import DataBatch, DataIter
from mxnet.module import Module
from mxnet.ndarray import NDArray

from hvd_utils.mxnet.run import MXNetRun
from hvd_utils.mxnet.state import optimizer_state


class Run(MXNetRun):
    """In `state`, "model" is a module whose optimizer is initialised.

    Give fit() the iterator from `begin_fit`, and `after_batch` as its last batch_end_callback.
    """

    def optimizer_arrays(self) -> dict[str, NDArray]:
        weights, _ = self.model.get_params()
        arrays: dict[str, NDArray] = {}
        for index, name in enumerate(self.model._param_names):
            if name not in self.model._fixed_param_names:
                weight = weights[name].as_in_context(self.device())
                arrays |= optimizer_state(self.model._updater, index, name, weight)
        return arrays

    def symbol(self) -> mx.sym.Symbol:
        return self.model.symbol

    def device(self) -> mx.Context:
        return device_of(self.model)

    def restore(self, saved: dict) -> None:
        # lr_mult and wd_mult need the weights' names, which a stock Horovod's wrapper holds back.
        optimizer = self.schedule.optimizer
        optimizer.idx2name = dict(enumerate(self.model._param_names))
        optimizer.set_wd_mult(optimizer.wd_mult)
        super().restore(saved)

    @property
    def batches_per_step(self) -> int:
        return getattr(self.args, "batches_per_allreduce", 1)

    def begin_fit(self, batches: Iterable[DataBatch]) -> Remaining:
        self.begin_training()
        if self.step < self.steps_per_epoch:
            self.begin_step()
        return Remaining(self, batches)

    def after_batch(self, progress: mx.model.BatchEndParam) -> None:
        """After each step, note fit()'s metrics by their names. After SIGTERM, save and exit."""
        if (progress.nbatch + 1) % self.batches_per_step:
            return
        self.add(**dict(progress.eval_metric.get_name_value()))
        progress.eval_metric.reset_local()
        self.end_step()
        if self.step < self.steps_per_epoch:
            self.begin_step()
        else:
            mx.nd.waitall()  # otherwise fit() may copy stale BatchNorm statistics

    def seed_step(self) -> None:
        """fit() reads a step's batch before the step ahead of it has ended, so Remaining seeds."""


class Remaining(DataIter):
    """The batches of an epoch's remaining steps. Its length is the number of those steps."""

    def __init__(self, run: Run, batches: Iterable[DataBatch]):
        super().__init__(run.args.batch_size)
        self.provide_data = run.model.data_shapes
        self.provide_label = run.model.label_shapes
        self.run = run
        self.batches = batches
        self.steps = range(run.step, run.steps_per_epoch)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[DataBatch]:
        batches = iter(self.batches)
        for step in self.steps:
            self.run.seed(self.run.seed_of(step))
            yield from itertools.islice(batches, self.run.batches_per_step)


class AccumulatingModule(Module):
    """Accumulates several batches for each step and allreduce. Bind it with grad_req="add"."""

    batches = 0
    batches_per_step = 1

    def update(self) -> None:
        self.batches += 1
        if self.batches % self.batches_per_step == 0:
            super().update()
            for (gradient,) in self._exec_group.grad_arrays:
                if gradient is not None:
                    gradient[:] = 0


def update_in_parts(optimizer: mx.optimizer.Optimizer, model: Module, parts: int) -> None:
    """Update the weights in about this many calls, if the optimizer can take several at once."""
    weights, _ = model.get_params()
    if optimizer.aggregate_num:
        optimizer.aggregate_num = min(math.ceil(len(weights) / parts), 60)  # more crashes MXNet


def device_of(model: Module) -> mx.Context:
    return model._context[0]


def quiet_logger() -> logging.Logger:
    """Silence fit()'s harmless warnings about an initialised module and rescaled gradients."""
    warnings.filterwarnings("ignore", "Parameters already initialized|Optimizer created manually")
    logger = logging.getLogger("module")
    logger.setLevel(logging.ERROR)
    return logger
