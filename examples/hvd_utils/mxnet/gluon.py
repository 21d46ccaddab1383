"""A run for Gluon, and small steps of its training loop that are right on any build of Horovod."""

from __future__ import annotations

import mxnet as mx
from mxnet.contrib import amp
from mxnet.gluon import Block, Trainer
from mxnet.ndarray import NDArray

from hvd_utils.mxnet.run import MXNetRun
from hvd_utils.mxnet.state import optimizer_state


class Run(MXNetRun):
    """In `state`, "model" is a block and "optimizer" is its trainer."""

    def optimizer_arrays(self) -> dict[str, NDArray]:
        updater = self.optimizer._updaters[0]
        arrays: dict[str, NDArray] = {}
        for index, weight in enumerate(self.optimizer._params):
            if weight.grad_req != "null":
                arrays |= optimizer_state(updater, index, weight.name, weight.data())
        return arrays

    def symbol(self) -> mx.sym.Symbol | None:
        """Only a hybridized block has one."""
        graph = getattr(self.model, "_cached_graph", None)  # its inputs and its outputs
        return graph[1] if graph else None

    def device(self) -> mx.Context:
        return device_of(self.model)


def device_of(model: Block) -> mx.Context:
    return model.collect_params().list_ctx()[0]


def clip_norm(trainer: Trainer, samples: int, limit: float) -> None:
    """Clip the norm of the mean gradient. Gluon's gradients are still sums over `samples`."""
    gradients = [weight.grad() for weight in trainer._params if weight.grad_req != "null"]
    sum_to_mean = trainer._scale / samples
    mx.gluon.utils.clip_global_norm(gradients, limit / sum_to_mean)


def start_loss_scaling(trainer: Trainer) -> dict:
    """Give the trainer a loss scaler. Return the scaler's attributes, for a Run's `state`."""
    amp.init_trainer(trainer)
    return vars(trainer._amp_loss_scaler)
