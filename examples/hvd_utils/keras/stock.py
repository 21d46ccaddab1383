"""Repairs a stock Horovod's DistributedOptimizer, which averages nothing under Keras 3.

It overrides methods that only Keras 2 calls. In Keras 3, every update goes through `apply`.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from types import MethodType
from typing import Any

import horovod._keras
import horovod.tensorflow as hvd
import keras

from hvd_utils.keras.training import as_tf

# The arguments of the function with which Horovod averages a list of gradients, after its name.
OPTIONS = (
    "device_dense",
    "device_sparse",
    "compression",
    "sparse_as_dense",
    "op",
    "gradient_predivide_factor",
    "groups",
    "process_set",
)


@functools.cache
def repair_stock_horovod() -> None:
    """Call this before hvd.DistributedOptimizer. The cookbook's Horovod is left as it is."""
    if importlib.util.find_spec("horovod._keras._keras3"):
        return
    horovod._keras.create_distributed_optimizer = distribute
    # Under mixed_float16, compile() puts this around the optimizer. It skips a step whose gradients
    # have overflowed, so it must see the average, or only some ranks would skip.
    scaler = keras.optimizers.LossScaleOptimizer
    scaler.apply = after_averaging(scaler.apply)


def distribute(optimizer: keras.Optimizer, name: str | None, **options: Any) -> keras.Optimizer:
    """The optimizer keeps its class, so a model that is saved with it opens in plain Keras."""
    if options["backward_passes_per_step"] != 1:
        raise ValueError("Under Keras 3, backward_passes_per_step needs the cookbook's Horovod.")
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    name = name or f"Distributed{type(inner).__name__}"
    inner.average = hvd._make_allreduce_grads_fn(name, *(options[each] for each in OPTIONS))
    inner.apply = MethodType(after_averaging(type(inner).apply), inner)
    return optimizer


def after_averaging(apply: Callable) -> Callable:
    """`apply` clips the gradients, so it clips their average."""

    def average_and_apply(optimizer: Any, grads: list, trainable_variables: Any = None) -> Any:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        average = getattr(inner, "average", None)
        if average:
            variables = trainable_variables or optimizer._trainable_variables
            grads = average(list(grads), list(map(as_tf, variables)))
        inner.average = None  # a LossScaleOptimizer goes on to call the inner optimizer
        try:
            return apply(optimizer, grads, trainable_variables)
        finally:
            inner.average = average

    return average_and_apply
