"""Talks to the other ranks, through whichever part of Horovod the script has initialised."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
BACKENDS = ("hvd_utils.pytorch.ddp", "horovod.torch", "horovod.tensorflow", "horovod.mxnet")


def backend() -> Any:
    """The module that the script calls `hvd`, or None in a program that has no ranks."""
    for module in map(sys.modules.get, BACKENDS):
        if module and module.is_initialized():
            return module
    return None


def rank() -> int:
    return backend().rank() if backend() else 0


def size() -> int:
    return backend().size() if backend() else 1


def gather(item: T, name: str) -> list[T]:
    """Every rank's item, on every rank. Horovod shows the name if a rank fails to take part."""
    return backend().allgather_object(item, name=name) if size() > 1 else [item]


def on_rank_0(task: Callable[[], T], name: str) -> T:
    """Run the task on rank 0, and return its result on all ranks. If it fails, all ranks exit."""
    result: Any = None
    failure = None
    if rank() == 0:
        try:
            result = task()
        except SystemExit as stop:
            failure = str(stop)
        except Exception as error:
            traceback.print_exc()  # at once, because the launcher ends the job with its first exit
            failure = f"Rank 0 failed with {type(error).__name__}: {error}"
    result, failure = gather((result, failure), name)[0]
    if failure is not None:
        sys.exit(failure)
    return result


def log(text: str, end: str = "\n") -> None:
    """Print on rank 0 only."""
    if rank() == 0:
        print(text + end, end="", flush=True)  # a single write, because mpirun tags each one
