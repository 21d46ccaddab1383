"""What a rank must know of each framework to stop in step with the others, and to go on."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from hvdbook.wrapping import around, turn_off_autotuning

Hook = Callable[..., Any]  # takes the function that would start a collective, and its arguments


class Framework:
    module: str

    def hook_collectives(self, hook: Hook) -> None:
        raise NotImplementedError

    def wait_for_collectives(self) -> None:
        """For those that a cell has started and left under way."""

    def trained_arrays(self, value: object) -> list[Any]:
        """NumPy copies of a model's trained weights. Any other value has none."""
        raise NotImplementedError


class PyTorch(Framework):
    module = "horovod.torch"

    def hook_collectives(self, hook: Hook) -> None:
        from horovod.torch import _library

        around(_library, "start", hook)

    def wait_for_collectives(self) -> None:
        from horovod.torch import _library

        for handle in list(_library.results):
            _library.wait(handle)

    def trained_arrays(self, value: object) -> list[Any]:
        import torch

        trained = value.parameters() if isinstance(value, torch.nn.Module) else []
        return [each.float().numpy(force=True) for each in trained if each.requires_grad]


class TensorFlow(Framework):
    """A graph runs without Python, so a whole call of a tf.function counts as one collective."""

    module = "horovod.tensorflow"

    def hook_collectives(self, hook: Hook) -> None:
        import tensorflow as tf
        from horovod.tensorflow import mpi_ops
        from tensorflow.python.data.ops.iterator_ops import OwnedIterator
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        is_collective: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

        def call_operation(original: Callable, *args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly():
                return hook(original, *args, **kwargs)
            return original(*args, **kwargs)

        def call_graph(original: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly() and function not in is_collective:
                is_collective[function] = has_a_collective(function.graph.as_graph_def())
            if is_collective.get(function):
                return call_operation(original, function, *args, **kwargs)
            return original(function, *args, **kwargs)

        for name in filter(names_a_collective, dir(mpi_ops.MPI_LIB)):
            if not name.endswith("_eager_fallback"):  # which the operation itself may call
                around(mpi_ops.MPI_LIB, name, call_operation)
        around(ConcreteFunction, "_call_flat", call_graph)
        turn_off_autotuning(tf, OwnedIterator)

    def trained_arrays(self, value: object) -> list[Any]:
        import tensorflow as tf

        if not (isinstance(value, tf.keras.Model) and value.built):
            return []
        optimizer: Any = getattr(value, "optimizer", None)
        steps = [optimizer.iterations] if hasattr(optimizer, "iterations") else []
        return [each.numpy() for each in [*value.trainable_weights, *steps]]


class MXNet(Framework):
    module = "horovod.mxnet"

    def hook_collectives(self, hook: Hook) -> None:
        from horovod.mxnet import mpi_ops

        for kind in ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter"):
            around(mpi_ops.MPI_MXNET_LIB_CTYPES, f"horovod_mxnet_{kind}_async", hook)

    def wait_for_collectives(self) -> None:
        """This also raises the error of one that has failed, and makes its arrays usable again."""
        sys.modules["mxnet"].nd.waitall()

    def trained_arrays(self, value: object) -> list[Any]:
        import mxnet as mx

        arrays = []
        if isinstance(value, mx.gluon.Block):
            parameters = value.collect_params().values()
            arrays = [each.list_data()[0] for each in parameters if each._grad is not None]
        elif isinstance(value, mx.mod.Module) and value.params_initialized:
            arrays = [array for _, array in sorted(value.get_params()[0].items())]
        return [array.asnumpy() for array in arrays]


def names_a_collective(name: str) -> bool:
    kinds = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "join")
    return name.lower().startswith("horovod") and any(kind in name.lower() for kind in kinds)


def has_a_collective(graph: Any) -> bool:
    nested = [node for function in graph.library.function for node in function.node_def]
    return any(names_a_collective(node.op) for node in [*graph.node, *nested])


@functools.cache
def in_use() -> Framework:
    """For use from hvd.init() on. An environment has one framework."""
    return next(each() for each in (PyTorch, TensorFlow, MXNet) if each.module in sys.modules)
