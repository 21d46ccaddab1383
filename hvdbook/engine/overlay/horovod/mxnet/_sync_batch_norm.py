"""Gives Gluon's SyncBatchNorm the batches of all ranks. By itself, it sees only one process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
from horovod.common.process_sets import global_process_set
from horovod.mxnet import _names, mpi_ops
from horovod.mxnet._hooks import around
from mxnet.gluon.contrib.nn import SyncBatchNorm
from mxnet.ndarray import NDArray

OPERATOR = "horovod_sync_batch_norm"


def by_channel(array: NDArray) -> NDArray:
    """The shape (samples, channels, positions), in float32 at least."""
    wide = array.astype("float32") if array.dtype == mx.np.float16 else array
    return wide.reshape(array.shape[0], array.shape[1], -1)


def total(array: NDArray) -> NDArray:
    return array.sum(axis=(0, 2), keepdims=True)


class Normalization(mx.operator.CustomOp):
    """A custom operator, and not a Function, so that it also works in a hybridized block."""

    def __init__(self, key: str, eps: float, momentum: float, fix_gamma: bool) -> None:
        super().__init__()
        self.key = key
        self.eps = eps
        self.momentum = momentum
        self.fix_gamma = fix_gamma

    def over_all_ranks(self, array: NDArray, what: str) -> NDArray:
        name = f"{self.name}.{what}"
        result = mpi_ops.allreduce(array.astype("float64"), op=mpi_ops.Sum, name=name)
        result.wait_to_read()  # frees the name, in case the graph is retained
        return result

    def batch_statistics(self, data: NDArray) -> tuple[NDArray, NDArray]:
        """Each sample has the same weight, however the ranks' batches differ in size."""
        self.name = _names.numbered(self.key, global_process_set)
        sums = total(data)
        counts = sums.ones_like() * (data.shape[0] * data.shape[2])
        sums, self.count = self.over_all_ranks(mx.nd.stack(sums, counts), "mean")
        mean = (sums / self.count).astype(data.dtype)
        squares = self.over_all_ranks(total((data - mean).square()), "variance")
        return mean, (squares / self.count).astype(data.dtype)

    def scale(self, gamma: NDArray) -> NDArray:
        scale = gamma.astype(self.mean.dtype).reshape(1, -1, 1)
        return scale.ones_like() if self.fix_gamma else scale

    def forward(self, is_train: bool, req: list, in_data: list, out_data: list, aux: list) -> None:
        data, gamma, beta = in_data
        wide = by_channel(data)
        self.is_training = is_train
        if is_train:
            self.mean, variance = self.batch_statistics(wide)
            for running, latest in zip(aux, (self.mean, variance)):
                step = (1 - self.momentum) * latest.reshape(-1).astype(running.dtype)
                running[:] = self.momentum * running + step
        else:
            self.mean, variance = (each.astype(wide.dtype).reshape(1, -1, 1) for each in aux)
        self.deviation = (variance + self.eps).sqrt()
        normalized = (wide - self.mean) / self.deviation
        result = normalized * self.scale(gamma) + beta.astype(wide.dtype).reshape(1, -1, 1)
        self.assign(out_data[0], req[0], result.reshape(data.shape).astype(data.dtype))

    def backward(
        self, req: list, out_grad: list, in_data: list, out_data: list, in_grad: list, aux: list
    ) -> None:
        """The gradients of gamma and beta stay local, because the trainer averages them."""
        data, gamma, _ = in_data
        upstream = by_channel(out_grad[0])
        normalized = (by_channel(data) - self.mean) / self.deviation
        of_beta = total(upstream)
        of_gamma = total(upstream * normalized)
        if self.is_training:
            sums = self.over_all_ranks(mx.nd.stack(of_beta, of_gamma), "gradient")
            through_mean, through_variance = (sums / self.count).astype(upstream.dtype)
            upstream = upstream - through_mean - normalized * through_variance
        of_data = upstream * self.scale(gamma) / self.deviation
        if self.fix_gamma:
            of_gamma = of_gamma.zeros_like()
        for target, request, gradient in zip(in_grad, req, (of_data, of_gamma, of_beta)):
            if request != "null":
                self.assign(target, request, gradient.reshape(target.shape).astype(target.dtype))


@mx.operator.register(OPERATOR)
class Declaration(mx.operator.CustomOpProp):
    """MXNet passes the arguments as text."""

    def __init__(self, key: str, eps: str, momentum: str, fix_gamma: str) -> None:
        super().__init__(need_top_grad=True)
        self.arguments = key, float(eps), float(momentum), fix_gamma == "True"

    def list_arguments(self) -> list[str]:
        return ["data", "gamma", "beta"]

    def list_auxiliary_states(self) -> list[str]:
        return ["moving_mean", "moving_var"]

    def infer_shape(self, in_shape: list) -> tuple:
        data = in_shape[0]
        channels = data[1:2]
        return [data, channels, channels], [data], [channels, channels]

    def infer_type(self, in_type: list) -> tuple:
        data = in_type[0]
        wide = mx.np.float32 if data == mx.np.float16 else data
        return [data, wide, wide], [data], [wide, wide]

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> Normalization:
        return Normalization(*self.arguments)


@around(SyncBatchNorm, "hybrid_forward")
def normalize_over_all_ranks(
    original: Callable,
    layer: SyncBatchNorm,
    functions: Any,
    x: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
) -> Any:
    inputs = x, gamma, beta, running_mean, running_var
    options = layer._kwargs
    has_peers = mpi_ops.is_initialized() and mpi_ops.size() > 1
    if options["use_global_stats"] or not has_peers:
        return original(layer, functions, *inputs)
    has_devices = layer.gamma._data or layer.gamma._deferred_init
    if has_devices and len(layer.gamma.list_ctx()) > 1:
        raise NotImplementedError("Under Horovod, SyncBatchNorm needs one device for each rank.")
    chosen = {name: options[name] for name in ("key", "eps", "momentum", "fix_gamma")}
    return functions.Custom(*inputs, op_type=OPERATOR, name="fwd", **chosen)
