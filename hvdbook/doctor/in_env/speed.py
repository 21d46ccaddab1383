"""Which library the allreduce uses, and how fast it is."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from hvdbook.doctor.report import LARGE_BYTES


def summing(name: str, framework: Any, hvd: Any, gpu: int | None) -> Callable[[int], Callable]:
    """For a length, a call that sums a tensor of ones over the ranks and waits for the result."""
    if name == "tensorflow":
        gpus = framework.config.list_physical_devices("GPU")
        framework.config.set_visible_devices([] if gpu is None else gpus[gpu], "GPU")
        if gpu is not None:
            framework.config.experimental.set_memory_growth(gpus[gpu], True)
    elif name == "pytorch" and gpu is not None:
        framework.cuda.set_device(gpu)

    def prepare(length: int) -> Callable[[], float]:
        if name == "mxnet":
            ones = framework.nd.ones(length, framework.cpu() if gpu is None else framework.gpu(gpu))
        elif name == "pytorch":
            ones = framework.ones(length, device="cpu" if gpu is None else "cuda")
        else:
            ones = framework.ones(length)

        def once() -> float:
            total = hvd.allreduce(ones, op=hvd.Sum, name=f"ones{length}")[-1]
            return float(total.asscalar() if name == "mxnet" else total)

        return once

    return prepare


def median_seconds(once: Callable[[], float], rounds: int, size: int) -> float:
    seconds = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        if (total := once()) != size:
            raise ArithmeticError(f"the sum of {size} ones came out as {total}")
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def transports(hvd: Any, gpu: int | None) -> dict[str, str]:
    controller = "MPI" if hvd.mpi_enabled() else "Gloo"
    on_cpu = os.getenv("HOROVOD_CPU_OPERATIONS", controller).upper().replace("GLOO", "Gloo")
    allreduce = "NCCL" if gpu is not None and hvd.nccl_built() else on_cpu
    return {"controller": controller, "allreduce": allreduce}


def shared_memory(hvd: Any, gpu: int | None) -> str | None:
    """Which ranks the allreduce reaches through shared memory. Stock Horovod cannot do this."""
    reach = getattr(hvd.mpi_ops._basics.MPI_LIB_CTYPES, "horovod_shared_memory_reach", None)
    if reach is None or (gpu is not None and hvd.nccl_built()):
        return None
    return (None, "each host", "all ranks")[reach(hvd.global_process_set.process_set_id)]


def time_allreduce(prepare: Callable[[int], Callable], size: int) -> dict[str, float]:
    small = median_seconds(prepare(1), 50, size)
    large = median_seconds(prepare(LARGE_BYTES // 4), 5, size)
    return {"latency_ms": small * 1e3, "mb_per_second": LARGE_BYTES / large / 1e6}
