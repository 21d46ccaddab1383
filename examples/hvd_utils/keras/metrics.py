"""Gives a compiled model's metrics the values that they have on the samples of all ranks.

A Keras metric holds sums, such as a total and a count. Adding those is right even for unequal
shards, and for a metric that is no mean, such as precision.
"""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np

from hvd_utils import ranks
from hvd_utils.metrics import plain


def pooled_metrics(model: keras.Model, prefix: str) -> dict:
    """The metrics of the latest call of model.evaluate, over all ranks."""
    return with_prefix(prefix, results_of(model, pooled_sums(model)))


def pooled_sums(model: keras.Model, earlier: Sequence = ()) -> list[np.ndarray]:
    """`earlier` has sums to add. A rank that has had no batch has not even built its metrics."""
    everyones = ranks.gather([each.numpy() for each in model.metrics_variables], "metrics")
    shapes = list(map(np.shape, everyones[0]))
    alike = [sums for sums in [*everyones, earlier] if list(map(np.shape, sums)) == shapes]
    return [np.sum(parts, axis=0) for parts in zip(*alike)]


def results_of(model: keras.Model, sums: list[np.ndarray]) -> dict:
    def results() -> dict:
        own = [variable.numpy() for variable in model.metrics_variables]
        assign(model.metrics_variables, sums)
        values = plain(model.get_metrics_result())
        assign(model.metrics_variables, own)
        return values

    return ranks.on_rank_0(results, "results")


def assign(variables: list, values: list) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)


def with_prefix(prefix: str, values: dict) -> dict:
    return {prefix + name: value for name, value in values.items()}
