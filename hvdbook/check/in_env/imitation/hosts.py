"""Places a rank on its imitated host. Horovod's launcher does most of this by itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from hvdbook.check.in_env.observer.hooks import after_import, with_arguments
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.wrapping import around

MEETING_POINT = ("MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def neighbours(recorder: Recorder) -> range:
    """The ranks on this rank's host."""
    first = 0
    for count in recorder.settings["hosts"]:
        if recorder.rank < first + count:
            break
        first += count
    return range(first, first + count)


def meet_at_the_launcher(
    variables: dict[str, str], recorder: Recorder, original: Callable, *args: Any, **kwargs: Any
) -> Any:
    """A script may name a cluster's address, or a port that a real job is using."""
    size = kwargs.get("world_size", -1)
    if size not in (-1, None, recorder.ranks):
        sys.exit(f"The script asks for {size} ranks, and the check has {recorder.ranks}. Set -np.")
    os.environ.update(variables)
    return with_arguments(original, args, kwargs, init_method=None)


def imitate(recorder: Recorder) -> None:
    settings, mine = recorder.settings, neighbours(recorder)
    if settings["gpus"] is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(settings["gpus"][mine.start : mine.stop])
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    host = sum(sum(settings["hosts"][: n + 1]) <= mine.start for n in range(len(settings["hosts"])))
    os.environ.update(
        LOCAL_RANK=str(recorder.rank - mine.start),
        LOCAL_WORLD_SIZE=str(len(mine)),
        GROUP_RANK=str(host),
        GROUP_WORLD_SIZE=str(len(settings["hosts"])),
    )
    variables = {name: os.environ[name] for name in MEETING_POINT}

    def change(torch: ModuleType) -> None:
        meet = partial(meet_at_the_launcher, variables, recorder)
        around(torch.distributed, "init_process_group", meet)

    after_import("torch", change)
