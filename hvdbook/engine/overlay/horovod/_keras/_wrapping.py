"""The parts of a distributed optimizer that are the same under Keras 2 and Keras 3."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from horovod.tensorflow import _gradients, _ranks, mpi_ops
from horovod.tensorflow._wire import as_tf


@dataclass(frozen=True)
class Options:
    name: str | None
    device_dense: str
    device_sparse: str
    compression: Any
    sparse_as_dense: bool
    gradient_predivide_factor: float
    op: int
    process_set: Any
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    groups: Any = None
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        if self.backward_passes_per_step < 1:
            raise ValueError("backward_passes_per_step must be at least 1.")


class Reduction:
    """Averages the gradients of all variables but those that the script has called local."""

    def __init__(self, options: Options, plain_class: type) -> None:
        self.options = options
        self.local: set[Any] = set()
        self.name = options.name or f"Distributed{plain_class.__name__}"

    def reducer(self, op: int, process_set: Any) -> Callable[..., list]:
        options = self.options
        return _gradients.make_reducer(
            self.name,
            options.device_dense,
            options.device_sparse,
            options.compression,
            options.sparse_as_dense,
            op,
            options.gradient_predivide_factor if op == mpi_ops.Average else 1.0,
            options.groups,
            process_set,
        )

    def keep_local(self, variable: Any) -> None:
        self.local.add(as_tf(variable).ref())

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list:
        if variables and all(map(_gradients.taped, variables)):
            return self.once_more(gradients, variables)
        reduce = self.reducer(self.options.op, self.options.process_set)
        return self.of_the_shared(reduce, gradients, variables, self.local, self.of_a_local)

    def once_more(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list:
        """For gradients that seem to be reduced already. If they are, a mean changes nothing."""
        marks = {as_tf(each).ref(): _gradients.taped(each) for each in variables}
        local = self.local | {ref for ref, mark in marks.items() if mark and mark.is_local}
        sets = [mark.process_set for mark in marks.values() if mark]
        reduce = self.reducer(mpi_ops.Average, sets[0] if sets else self.options.process_set)
        return self.of_the_shared(reduce, gradients, variables, local, lambda gradient: gradient)

    @staticmethod
    def of_the_shared(
        reduce: Callable, gradients: Sequence, variables: Sequence, local: set, of_a_local: Callable
    ) -> list:
        shared = [i for i, each in enumerate(variables) if as_tf(each).ref() not in local]
        reduced = reduce([gradients[i] for i in shared], [variables[i] for i in shared])
        by_index = dict(zip(shared, reduced))
        return [
            by_index[index] if index in by_index else of_a_local(gradient)
            for index, gradient in enumerate(gradients)
        ]

    def of_a_local(self, gradient: Any) -> Any:
        if gradient is None or not self.options.scale_local_gradients:
            return gradient
        return _gradients.divided(gradient, _ranks.size_of(self.options.process_set))


class Variables(list):
    """Older scripts call optimizer.variables(), and newer ones do not."""

    def __call__(self) -> Variables:
        return self


def is_keras_2(its_class: type) -> bool:
    return any(base.__module__.startswith("tf_keras.") for base in its_class.__mro__)


def with_the_same_identity(subclass: Any, plain_class: type) -> type:
    """So that Keras saves it as the plain optimizer, and a model opens without Horovod."""
    keras: Any = importlib.import_module("tf_keras" if is_keras_2(plain_class) else "keras")
    name = plain_class.__name__
    subclass.__name__ = subclass.__qualname__ = name
    subclass.__module__ = plain_class.__module__
    if getattr(keras.optimizers, name, None) is plain_class:
        subclass.__module__ = "keras.optimizers"
    registered = keras.saving.get_registered_name(plain_class)
    if registered != name:
        package, _, short_name = registered.rpartition(">")
        keras.saving.register_keras_serializable(package, short_name)(subclass)
        keras.saving.get_custom_objects()[registered] = plain_class
    return subclass
