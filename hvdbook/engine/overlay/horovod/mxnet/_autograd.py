"""Puts a collective into MXNet's graph."""

from __future__ import annotations

from collections.abc import Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray


class Recorded(mx.autograd.Function):
    def __init__(self, result: NDArray, gradient: Callable[[NDArray], NDArray]) -> None:
        super().__init__()
        self.result = result
        self.gradient = gradient

    def forward(self, _array: NDArray) -> NDArray:
        result = self.result
        del self.result  # it would keep its own node of the graph alive
        return result

    def backward(self, upstream: NDArray) -> NDArray:
        # Under create_graph, MXNet would record this pass. It refuses a second gradient by itself.
        with mx.autograd.pause():
            return self.gradient(upstream)


def is_recorded(array: NDArray) -> bool:
    return mx.autograd.is_recording() and np.issubdtype(array.dtype, np.floating)


def record(array: NDArray, result: NDArray, gradient: Callable[[NDArray], NDArray]) -> NDArray:
    """`gradient` turns the gradient of `result` into the gradient of `array`."""
    if not (array.size and result.size):
        raise ValueError(
            "MXNet cannot differentiate an empty array. Give every rank at least one row, "
            "or call this collective under autograd.pause()."
        )
    # A Function cannot add to a gradient, as grad_req="add" asks. The operator before it can.
    return Recorded(result, gradient)(mx.nd.identity(array))


def needs_a_gradient(array: NDArray) -> bool:
    """Whether the array is a parameter, or was computed from one while MXNet was recording."""
    try:
        inputs = mx.autograd.get_symbol(array).list_inputs()
    except mx.MXNetError:  # it is not in the graph
        return False
    return any(name.startswith("var") for name in inputs)  # constants are called "null0" and so on
