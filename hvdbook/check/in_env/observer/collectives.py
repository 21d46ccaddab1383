"""Records which collective a rank is in, by hooking the calls into Horovod's compiled library."""

from __future__ import annotations

import ctypes
import importlib.util
import inspect
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from hvdbook.check.in_env.observer.hooks import after_import
from hvdbook.check.in_env.observer.recorder import STEPS, Recorder, stack
from hvdbook.wrapping import around

KINDS = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "join", "barrier")
LONG_SLEEP_SECONDS = 10  # a shorter one may be part of a loop that never ends


def observe(recorder: Recorder) -> None:
    after_import("horovod.common.basics", partial(observe_basics, recorder))
    after_import("horovod.torch.mpi_ops", partial(observe_pytorch, recorder))
    after_import("horovod.tensorflow.mpi_ops", partial(observe_tensorflow, recorder))
    after_import("horovod.tensorflow", partial(observe_tapes, recorder))
    after_import("horovod.mxnet.mpi_ops", partial(observe_mxnet, recorder))
    after_import("mpi4py", partial(note_mpi4py, recorder))
    around(time, "sleep", partial(sleep, recorder))


def note_mpi4py(recorder: Recorder, mpi4py: ModuleType) -> None:
    """A script may average by hand with it. Its collectives are not followed."""
    if "horovod" not in sys.modules:
        recorder.emit("library", name="mpi4py", version=mpi4py.__version__, is_ours=False)


def sleep(recorder: Recorder, original: Callable[[float], None], seconds: float) -> None:
    """A rank that sleeps will come back, unlike one that is stuck."""
    if threading.current_thread() is threading.main_thread():
        recorder.waited_at = recorder.moment
        if seconds > LONG_SLEEP_SECONDS:
            recorder.emit("sleep", until=time.time() + float(seconds))
    original(seconds)


def entry_points(library: Any) -> dict[str, str]:
    """The library's functions that start a collective, each with its kind."""
    found = {}
    for function in dir(library):
        if match := re.match(rf"horovod_(?:torch_)?(?:grouped_)?({'|'.join(KINDS)})", function):
            found[function] = match[1]
    return found


def observe_basics(recorder: Recorder, basics: ModuleType) -> None:
    def init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier = set(os.listdir("/proc/self/task"))
        is_ours = importlib.util.find_spec("horovod.common._cookbook") is not None
        version = sys.modules["horovod"].__version__
        recorder.emit_once("library", name="Horovod", version=version, is_ours=is_ours)
        with recorder.waiting_in("hvd.init()"):
            result = original(*args, **kwargs)
        # These are busy even while the rank is stuck.
        recorder.emit("threads", ids=sorted(set(os.listdir("/proc/self/task")) - earlier))
        recorder.note_collective("init")
        return result

    def shutdown(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder.wait_for_the_others("hvd.shutdown()")
        return original(*args, **kwargs)

    around(basics.HorovodBasics, "init", init)
    around(basics.HorovodBasics, "shutdown", shutdown)


def observe_pytorch(recorder: Recorder, operations: ModuleType) -> None:
    """A call returns a handle at once, and a second call waits for it."""
    library = getattr(operations, "mpi_lib", None)  # a failed build has none
    names: dict[int, str] = {}

    def start(kind: str, original: Callable[..., int], *args: Any) -> int:
        if kind == "join":
            recorder.emit("join")
        recorder.note_collective(kind)
        recorder.shards.has_scattered |= kind == "reducescatter"
        handle = original(*args)
        name = next((word.decode() for word in args if isinstance(word, bytes)), "")
        names[handle] = f"{kind}.{name}" if name else f"{kind}.noname.{handle}"
        if kind in ("join", "barrier"):
            names[handle] = kind
        return handle

    def wait(is_final: bool, original: Callable[..., Any], handle: int, *args: Any) -> Any:
        name = names.pop(handle, "") if is_final else names.get(handle, "")
        with recorder.waiting_in(name):
            return original(handle, *args)

    def alltoall(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        with recorder.carefully(STEPS):
            recorder.shards.note_an_alltoall(tensor)
        return original(tensor, *args, **kwargs)

    around(operations, "alltoall", alltoall)
    for function, kind in entry_points(library).items():
        around(library, function, partial(start, kind))
    for function in dir(library):
        if function.startswith("horovod_torch_wait_"):
            around(library, function, partial(wait, function.endswith("_and_clear")))


def given_name() -> str:
    """The collectives of horovod.keras take a name, but do not pass it on."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "horovod._keras":
            return frame.f_locals.get("name") or "noname"
    return "noname"


def observe_tensorflow(recorder: Recorder, operations: ModuleType) -> None:
    """An eager call waits. In a graph no Python runs, and only Horovod's warning has the name."""

    def call(kind: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("reduce_op") == operations.Adasum:
            recorder.emit_once("adasum")
        if not operations.tf.executing_eagerly():
            note_sent(recorder, kind, kwargs.get("name"))
            return original(*args, **kwargs)
        if kind == "join":
            recorder.emit("join")
        recorder.note_collective(kind)
        with recorder.waiting_in(f"{kind}.{kwargs.get('name') or given_name()}"):
            return original(*args, **kwargs)

    for function, kind in entry_points(operations.MPI_LIB).items():
        around(operations.MPI_LIB, function, partial(call, kind))


def observe_tapes(recorder: Recorder, hvd: ModuleType) -> None:
    def register(original: Callable[..., Any], tape: Any, source: Any) -> Any:
        recorder.local_variables[id(source)] = source
        return original(tape, source)

    if hasattr(hvd._DistributedGradientTape, "register_local_source"):  # since Horovod 0.26
        around(hvd._DistributedGradientTape, "register_local_source", register)


def observe_mxnet(recorder: Recorder, operations: ModuleType) -> None:
    """No call waits. The rank waits wherever it next reads a result."""

    def call(kind: str, original: Callable[..., Any], *args: Any) -> Any:
        name = next((word.value for word in args if isinstance(word, ctypes.c_char_p)), None)
        if name and name.startswith(b"noname."):  # our build numbers these in Python
            name = None
        note_sent(recorder, kind, name.decode() if name else None)
        return original(*args)

    library = operations.MPI_MXNET_LIB_CTYPES
    for kind in KINDS:
        function = f"horovod_mxnet_{kind}_async"
        if hasattr(library, function):
            around(library, function, partial(call, kind))


def note_sent(recorder: Recorder, kind: str, name: str | None) -> None:
    recorder.note_collective(kind)
    if name is None or recorder.is_news("sent", kind, name):
        recorder.emit("sent", name=f"{kind}.{name or 'noname'}", stack=stack())
