"""Horovod's compiled library, and the handles of the collectives that are under way in it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from horovod.common.basics import HorovodBasics
from horovod.common.exceptions import HorovodInternalError
from horovod.common.util import check_installed_version

try:
    from horovod.torch import mpi_lib_v2 as mpi_lib
except Exception as error:  # often because it was built for another PyTorch
    check_installed_version("pytorch", torch.__version__, error)
    raise
check_installed_version("pytorch", torch.__version__)

basics = HorovodBasics(__file__, "mpi_lib_v2")

# Goes up at init() and join(), after which ranks with different pasts work together.
generation = 0
unnamed_so_far: Counter[tuple] = Counter()
# For each handle, a function that gives the result once the collective has finished.
results: dict[int, Callable[[], Any]] = {}
# For each reducer, the thread that uses its optimizer.
training_threads: WeakKeyDictionary[Any, threading.Thread] = WeakKeyDictionary()


def is_built_for_gpus() -> bool:
    return basics.cuda_built() or basics.rocm_built()


def start_a_generation() -> None:
    global generation
    generation += 1
    unnamed_so_far.clear()


def name_or_next(name: str | None, process_set: Any) -> str:
    """Horovod's own default counts all collectives, of which ranks may have sent more or fewer."""
    if name:
        return name
    key = (process_set.process_set_id, *(process_set.ranks or ()))
    unnamed_so_far[key] += 1
    return f"noname.{unnamed_so_far[key]}"


def function_for(kind: str, tensor: torch.Tensor) -> Callable[..., int]:
    """The library has one function for all types of a device, under a name for each type."""
    tensor_type = tensor.type().replace(".", "_").replace("BFloat16", "Half")
    function = getattr(mpi_lib, f"horovod_torch_{kind}_async_{tensor_type}", None)
    if function is None:
        raise ValueError(f"Horovod's {kind} does not take a {tensor.type()}.")
    return function


def start(function: Callable[..., int], arguments: tuple, result: Callable[[], Any]) -> int:
    try:
        handle = function(*arguments)
    except RuntimeError as error:
        raise HorovodInternalError(error) from error
    results[handle] = result
    return handle


def wait(handle: int, unless_deadlock: bool = False) -> bool:
    """Sleeps where the deadlock detector sees it, and tells whether the collective has finished.

    Another thread's wait proves no deadlock, as the thread that trains may only be slow.
    """
    threads = {thread for thread in list(training_threads.values()) if thread.is_alive()}
    in_backward = torch._C._current_graph_task_id() != -1  # which on a GPU has its own thread
    if threads and threading.current_thread() not in threads and not in_backward:
        unwatched = 0
        return mpi_lib.horovod_torch_wait_while_training(handle, unwatched, unless_deadlock)
    return mpi_lib.horovod_torch_wait_while_training(handle, len(threads) or 1, unless_deadlock)


def finish(handle: int) -> Any:
    if handle not in results:
        return None
    wait(handle)
    result = results.pop(handle)
    try:
        mpi_lib.horovod_torch_wait_and_clear(handle)
    except RuntimeError as error:
        raise HorovodInternalError(error) from error
    return result()
