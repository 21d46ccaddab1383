"""Guards for the optimizers of Gluon and Module."""

from __future__ import annotations

import functools
import sys
from typing import Any

import mxnet as mx
from horovod.mxnet import mpi_ops
from horovod.mxnet.compression import Compression

NOT_AVERAGED = (
    "WARNING from Horovod: NOTHING IS AVERAGED. Module was given its optimizer by name ({0!r}), so "
    "each rank trains a model of its own. Pass optimizer=hvd.DistributedOptimizer("
    "mx.optimizer.create({0!r}, rescale_grad=1 / batch_size, ...)) and kvstore=None.\n"
)


def as_before_any_wrap(optimizer: Any) -> Any:
    """A wrap divides rescale_grad by the number of ranks, which must not happen twice."""
    optimizer = getattr(optimizer, "_optimizer", optimizer)
    before, after = getattr(optimizer, "_horovod_rescaling", (None, None))
    if after is not None and optimizer.rescale_grad == after:
        optimizer.rescale_grad = before
    return optimizer


def rescale(optimizer: Any, factor: float) -> None:
    optimizer._horovod_rescaling = optimizer.rescale_grad, optimizer.rescale_grad * factor
    optimizer.rescale_grad *= factor


class ShareInFloat16:
    """fp16 compression of each rank's share of the mean, as their sum may not fit."""

    def __init__(self, process_set: Any) -> None:
        self.process_set = process_set

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        return Compression.fp16.compress(tensor / self.process_set.size())

    def decompress(self, tensor: Any, context: Any) -> Any:
        return Compression.fp16.decompress(tensor, context) * self.process_set.size()


def without_overflow(compression: Any, predivide_factor: float, process_set: Any) -> Any:
    is_undivided = compression is Compression.fp16 and predivide_factor == 1.0
    return ShareInFloat16(process_set) if is_undivided else compression


init_optimizer = mx.mod.Module.init_optimizer


@functools.wraps(init_optimizer)
def init_optimizer_and_warn(
    module: Any, kvstore: Any = "local", optimizer: Any = "sgd", *args: Any, **kwargs: Any
) -> None:
    earlier = module._optimizer
    init_optimizer(module, kvstore, optimizer, *args, **kwargs)
    if module._optimizer is earlier:  # fit() always passes one, which a ready module ignores
        return
    has_company = mpi_ops.is_initialized() and mpi_ops.size() > 1
    mxnet_averages = "dist" in str(getattr(kvstore, "type", kvstore))
    if isinstance(optimizer, str) and has_company and not mxnet_averages:
        sys.stderr.write(NOT_AVERAGED.format(optimizer))  # old scripts often silence `warnings`


mx.mod.Module.init_optimizer = init_optimizer_and_warn
