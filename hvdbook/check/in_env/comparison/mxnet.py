"""The comparison in Gluon."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon.data import DataLoader
from mxnet.ndarray import NDArray

from hvdbook.check.in_env.comparison.comparison import NORMAL, UNIFORM, Comparison, unclipped
from hvdbook.check.in_env.observer.hooks import leaves, with_arguments
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.wrapping import around


def write(array: NDArray, value: np.ndarray) -> None:
    """An assignment to a slice fails on a weight that oneDNN has laid out in its own way."""
    mx.nd.array(value, array.context, array.dtype).copyto(array)


def batch_norm(original: Callable, layer: Any, ops: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
    """Scales each sample by itself. Running statistics alone could let a deep model overflow."""
    layer._kwargs["use_global_stats"] = True
    power = ops.mean(ops.square(inputs), axis=0, exclude=True, keepdims=True)
    return original(layer, ops, ops.broadcast_mul(inputs, ops.rsqrt(power + 1e-3)), *args, **kw)


def without_dropout(original: Callable, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | {"p": 0})


def fixed(comparison: Comparison, original: Callable, draw: Any, *args: Any) -> Any:
    drawn = original(draw, *args)
    parameters = args[1]
    if not comparison.fixes_noise or isinstance(parameters[0], NDArray):
        return drawn
    if draw.__name__ == "_random_normal":
        comparison.note_noise(drawn.asnumpy())
        drawn[:] = parameters[0] + NORMAL * parameters[1]
    elif draw.__name__ == "_random_uniform":
        drawn[:] = (1 - UNIFORM) * parameters[0] + UNIFORM * parameters[1]
    return drawn


def create_loader(original: Callable, *args: Any, **kwargs: Any) -> None:
    """The samples must pass through this process before they are stacked."""
    with_arguments(original, args, kwargs, num_workers=0, auto_reload=False)


def join(batches: list[list]) -> list:
    return [sample for batch in batches for sample in batch]


class Reading:
    """Stands for one pass over a loader, and lives as long as that."""


def iterate(comparison: Comparison, _original: Callable, loader: DataLoader) -> Iterator:
    reading = Reading()
    for indices in loader._batch_sampler:
        with comparison.loading():
            samples = [loader._dataset[index] for index in indices]
        batch = loader._batchify_fn(comparison.hand_out(reading, loader._dataset, samples, join))
        comparison.note_labels([each.asnumpy() for each in leaves(batch, NDArray)])
        yield batch


def observe(_mxnet: Any, recorder: Recorder) -> None:
    comparison = Comparison(recorder, NDArray.asnumpy, write)
    around(mx.gluon.nn.BatchNorm, "hybrid_forward", batch_norm)
    around(mx.gluon.contrib.nn.SyncBatchNorm, "hybrid_forward", batch_norm)
    # Not through predict mode, in which oneDNN's layers give wrong gradients.
    for operations in (mx.nd, mx.sym):
        around(operations, "Dropout", lambda _original, data, *_, **__: 1 * data)
        around(operations, "RNN", without_dropout)
    around(mx.gluon.utils, "clip_global_norm", partial(unclipped, "max_norm"))
    around(mx.nd.random, "_random_helper", partial(fixed, comparison))
    around(DataLoader, "__init__", create_loader)
    around(DataLoader, "__iter__", partial(iterate, comparison))
