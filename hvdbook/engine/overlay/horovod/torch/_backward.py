"""Runs code when the user's call of backward() is about to return."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol
from weakref import WeakSet

import torch


class Listener(Protocol):
    serial: int

    def end_of_backward(self) -> None: ...


listeners_of_task: dict[int, WeakSet[Listener]] = {}


def tell_at_the_end(listeners: Iterable[Listener]) -> None:
    """For a hook to call, during a backward pass."""
    task = torch._C._current_graph_task_id()
    if task not in listeners_of_task:
        listeners_of_task[task] = WeakSet()
        callback = functools.partial(untraced(end_of_task), task)
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    listeners_of_task[task].update(listeners)


def end_of_task(task: int) -> None:
    # All ranks tell their listeners in the order in which those were made.
    listeners = sorted(listeners_of_task.pop(task), key=lambda listener: listener.serial)
    outer_node = torch._C._current_autograd_node()
    if outer_node is None:
        for listener in listeners:
            listener.end_of_backward()
        return

    # Re-entrant checkpointing runs a backward pass inside a node of the user's pass.
    def pass_on(*_: Any) -> None:
        for hook in hooks:
            hook.remove()
        tell_at_the_end(listeners)

    hooks = [outer_node.register_hook(pass_on)]
    # PyTorch 2.4 skips a hook that a node gets while it runs, so the nodes after it get one too.
    hooks += [node.register_prehook(pass_on) for node, _ in outer_node.next_functions if node]


@functools.cache
def untraced(function: Callable) -> Callable:
    """Keeps torch.compile out of it. It is no decorator, as the compiler is slow to import."""
    return torch.compiler.disable(function)


def is_compiled() -> bool:
    """Compiled autograd does not tell when its pass ends."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)
