"""The size of a process set, and this rank's place in it, also for the graphs of an elastic job."""

from __future__ import annotations

import os
from typing import Any

from horovod.common.process_sets import global_process_set
from horovod.tensorflow import mpi_ops


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") != "0"


def has_company(process_set: Any = global_process_set) -> bool:
    """Whether to build collectives at all. An elastic job's graph must serve any size."""
    return is_elastic() or (process_set.included() and process_set.size() > 1)


def is_distributed() -> bool:
    return mpi_ops.is_initialized() and has_company()


def size_of(process_set: Any) -> Any:
    return mpi_ops.size_op(process_set.process_set_id) if is_elastic() else process_set.size()


def rank_in(process_set: Any) -> Any:
    is_global = process_set.process_set_id == global_process_set.process_set_id
    return mpi_ops.rank_op() if is_elastic() and is_global else process_set.rank()
