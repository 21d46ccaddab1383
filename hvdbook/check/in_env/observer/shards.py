"""Finds PyTorch parameters that are meant to differ by rank, from the collectives around them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def parameters_behind(tensor: Any) -> Iterator[Any]:
    """Those that the tensor's gradient would reach."""
    waiting = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        waiting += [earlier for earlier, _ in node.next_functions]


def is_horovods(optimizer: Any) -> bool:
    return hasattr(optimizer, "synchronize")


class Shards:
    def __init__(self) -> None:
        self.has_scattered = False  # whether the script has called reducescatter
        self.behind_an_alltoall: dict[int, Any] = {}  # held, so that no id is used again
        self.found: set[int] = set()

    def note_an_alltoall(self, tensor: Any) -> None:
        self.behind_an_alltoall.update({id(each): each for each in parameters_behind(tensor)})

    def look_among(self, parameters: list, optimizer: Any) -> None:
        """For a table or an expert that serves all ranks through alltoall, and is not averaged."""
        if not is_horovods(optimizer):
            self.found.update(self.behind_an_alltoall.keys() & set(map(id, parameters)))

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self.found
