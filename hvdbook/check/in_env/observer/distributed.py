"""Records which collective of torch.distributed a rank is in."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.wrapping import around

COLLECTIVES = (
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object"),
    *("broadcast", "broadcast_object_list", "scatter", "scatter_object_list"),
    *("all_to_all", "all_to_all_single", "send", "recv"),
    *("barrier", "monitored_barrier", "new_group"),
)


def collective(recorder: Recorder, name: str, original: Callable, *args: Any, **kwargs: Any) -> Any:
    if not recorder.is_the_rank and os.getenv("HVDBOOK_PREVIEW"):
        os._exit(1)  # a fork of ours must not speak on the rank's connections
    recorder.note_collective(name)
    with recorder.waiting_in(name):
        return original(*args, **kwargs)


def observe(recorder: Recorder) -> None:
    def init(original: Callable, *args: Any, **kwargs: Any) -> Any:
        version = torch.__version__.partition("+")[0]
        recorder.emit_once("library", name="torch.distributed", version=version, is_ours=False)
        return collective(recorder, "init_process_group", original, *args, **kwargs)

    def destroy(original: Callable, group: Any = None) -> None:
        if group is None:
            recorder.wait_for_the_others("destroy_process_group")
        original(group)

    def join(original: Callable, *args: Any) -> Any:
        recorder.emit("join")
        return collective(recorder, "join", original, *args)

    for name in filter(partial(hasattr, dist), COLLECTIVES):
        around(dist, name, partial(collective, recorder, name))
    around(dist, "init_process_group", init)
    around(dist, "destroy_process_group", destroy)
    around(Join, "__exit__", join)
    wrapping = partial(collective, recorder, "DistributedDataParallel()")
    around(DistributedDataParallel, "__init__", wrapping)
