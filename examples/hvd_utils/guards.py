"""Checks that end a job with the cause and the fix, where it would go wrong in silence."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
import zlib
from collections.abc import Iterable
from types import TracebackType

import numpy as np

from hvd_utils import ranks

LAUNCHER_SIZES = (
    "HOROVOD_SIZE",
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
# How Horovod tells a rank that another one has gone.
RANK_HAS_GONE = re.compile(r"has been shut down|Connection (closed|reset) by peer|has ended while")


def check_launch(gpu: int | None, launcher: str = "horovodrun") -> None:
    """Exit if the ranks are not connected, or if two of them share a GPU."""
    sys.excepthook = show_error
    check_size(launcher)
    placement = (os.uname().nodename, None if gpu is None else gpu_uuid(gpu))
    check_gpus(ranks.gather(placement, "placement"))


def show_error(kind: type, error: BaseException, trace: TracebackType | None) -> None:
    """When one rank fails, the others' tracebacks would bury its own."""
    is_horovods = kind.__name__ == "HorovodInternalError" or "Horovod" in str(error)
    if is_horovods and RANK_HAS_GONE.search(str(error)):
        print(f"Look for another rank's message. {error}", file=sys.stderr, flush=True)
    else:
        sys.__excepthook__(kind, error, trace)


def check_size(launcher: str) -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and ranks.size() == 1:
        library = "PyTorch" if launcher == "torchrun" else "Horovod"
        sys.exit(f"{started} processes were started, but {library} sees 1. Launch with {launcher}.")


def gpu_uuid(gpu: int) -> str:
    """Identify a GPU by its UUID. Its index depends on which GPUs the rank can see."""
    driver = ctypes.CDLL("libcuda.so.1")
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)  # v2 supports MIG
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    error = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), gpu)
    error = error or get_uuid(uuid, device)
    if error:
        sys.exit(f"NVIDIA's driver gives error {error} for GPU {gpu}. Check it, or pass --no-cuda.")
    return uuid.raw.hex()


def check_gpus(placements: list[tuple]) -> None:
    """`placements` has each rank's host and GPU, which is None on the CPU."""
    for placement in placements:
        host, *_, gpu = placement
        if gpu is not None and placements.count(placement) > 1:
            sys.exit(f"{host} has more ranks than GPUs. Lower -np, or pass --no-cuda.")


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        advice = "Lower --lr, or raise --warmup-epochs."
        sys.exit(f"The loss is {loss} on rank {ranks.rank()}. {advice}")


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    """Exit if the ranks' weights differ, even in one bit."""
    checksum = 0
    for array in weights:
        checksum = zlib.crc32(array.tobytes(), checksum)
    if len(set(ranks.gather(checksum, "weights"))) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")
