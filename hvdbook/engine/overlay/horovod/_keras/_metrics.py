"""Gives Keras's own metrics the value that they would have on the samples of all ranks.

The mean of the ranks' values is another number if the ranks have unequal numbers of samples, or if
the metric is no mean, as with precision. So the ranks average the metrics' totals and counts.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from horovod.tensorflow._layers import is_of_keras
from horovod.tensorflow._wire import as_tf


def leaves(metrics: list) -> list:
    """Keras 3 holds the metrics that compile() was given inside one metric."""
    is_group = [type(each).__name__ == "CompileMetrics" for each in metrics]
    inner = [leaf for each, group in zip(metrics, is_group) if group for leaf in each.metrics]
    return [each for each, group in zip(metrics, is_group) if not group] + inner


def variables_of(model: Any) -> list:
    """A metric of the user's may hold anything, such as a maximum, so it is left out."""
    metrics = [each for each in leaves(list(model.metrics)) if is_of_keras(type(each))]
    return [as_tf(variable) for metric in metrics for variable in metric.variables]


def state_of(model: Any) -> list[np.ndarray]:
    return [variable.numpy() for variable in variables_of(model)]


def results_with(model: Any, state: list[np.ndarray]) -> dict[str, np.ndarray]:
    variables, before = variables_of(model), state_of(model)
    for variable, value in zip(variables, state):
        variable.assign(value)
    results = {name: np.asarray(value) for name, value in model.get_metrics_result().items()}
    for variable, value in zip(variables, before):
        variable.assign(value)
    return results


def shapes_of(state: list[np.ndarray]) -> list[tuple]:
    return [np.shape(value) for value in state]


def pooled(model: Any, logs: dict, prefix: str, mine: list, everyones: list[list]) -> dict:
    """New values for those entries of `logs` that still are the results of the model's metrics."""
    if not mine or any(shapes_of(each) != shapes_of(state_of(model)) for each in everyones):
        return {}
    mean = [
        np.mean(each, axis=0, dtype=np.float64).astype(each[0].dtype) for each in zip(*everyones)
    ]
    local, shared = results_with(model, mine), results_with(model, mean)
    return {
        prefix + name: shared[name]
        for name in local
        if prefix + name in logs and np.array_equal(logs[prefix + name], local[name])
    }
