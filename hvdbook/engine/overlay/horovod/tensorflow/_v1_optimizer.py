"""Averages the gradients that reach a tf.compat.v1 optimizer from a plain tape or tf.gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from horovod.tensorflow import _gradients, _ranks
from horovod.tensorflow._wire import as_written


def mark_as_computed(variables: Iterable[Any]) -> None:
    """compute_gradients averages their gradients, which the script may then clip."""
    for variable in variables:
        variable._horovod_computed = True


def is_averaged(variable: Any) -> bool:
    return hasattr(variable, "_horovod_computed") or _gradients.taped(variable) is not None


@as_written
def average_the_rest(optimizer: Any, pairs: Iterable[tuple]) -> list[tuple]:
    pairs = list(pairs)
    rest = [(gradient, variable) for gradient, variable in pairs if not is_averaged(variable)]
    shared = [pair for pair in rest if pair[1].ref() not in optimizer._local_vars]
    variables = [variable for _, variable in shared]
    means = optimizer._allreduce_grads([gradient for gradient, _ in shared], variables)
    changed = dict(zip(map(id, variables), means))
    for gradient, variable in rest:
        if id(variable) not in changed and gradient is not None and optimizer.scale_local_gradients:
            changed[id(variable)] = _gradients.divided(
                gradient, _ranks.size_of(optimizer.process_set)
            )
    return [(changed.get(id(variable), gradient), variable) for gradient, variable in pairs]
