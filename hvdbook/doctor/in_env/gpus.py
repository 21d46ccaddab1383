"""Which GPU a rank would use, and whether another rank shares it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

from hvdbook.doctor.in_env.ranks import grouped, named
from hvdbook.findings import Finding


def visible_gpus() -> tuple[list[dict[str, str]], str]:
    """The driver's GPUs, regardless of the framework's build, and the reason if there are none."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], "there is no NVIDIA driver"
    count, device, gpus = ctypes.c_int(), ctypes.c_int(), []
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return [], "the driver shows none" if code == 100 else f"the driver gives error {code}"
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid  # v2 knows MIG
    for number in range(count.value):
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), number)
        cuda.cuDeviceGetName(name, 256, device)
        get_uuid(uuid, device)
        gpus.append({"name": name.value.decode(errors="replace"), "uuid": uuid.raw.hex()})
    return gpus, "" if gpus else "the driver shows none"


def framework_has_gpus(name: str, framework: Any) -> bool:
    if name == "tensorflow":
        return bool(framework.config.list_physical_devices("GPU"))
    return bool(framework.context.num_gpus() if name == "mxnet" else framework.cuda.is_available())


def choose_device(name: str, framework: Any, hvd: Any, no_cuda: bool) -> tuple[int | None, dict]:
    """Returns the GPU that an example would use (None for the CPU), and the facts to report."""
    gpus, trouble = ([], "") if no_cuda else visible_gpus()
    if gpus and hvd.cuda_built() and not framework_has_gpus(name, framework):
        gpus, trouble = [], f"the driver shows {len(gpus)}, but {name} can use none"
    number = hvd.local_rank() % len(gpus) if gpus else None
    in_use = number if hvd.cuda_built() else None
    return in_use, {
        "device": "CPU" if in_use is None else f"GPU {in_use} ({gpus[in_use]['name']})",
        "gpu": None if number is None else gpus[number]["uuid"],
        "gpu_trouble": trouble,
    }


def check_gpus(ranks: list[dict]) -> Iterator[Finding]:
    with_a_gpu = [rank for rank in ranks if rank["gpu"]]
    for group in grouped(((rank["host"], rank["gpu"]), rank) for rank in with_a_gpu).values():
        if len(group) > 1:
            real = "CUDA" in group[0]["built_with"]
            cause = f"One GPU {'is' if real else 'would be'} shared by {named(group)}."
            fix = "Start no more ranks on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES."
            yield Finding("error" if real else "warning", "shared-gpu", cause, fix)
    if lacking := [rank for rank in with_a_gpu if "NCCL" not in rank["built_with"]]:
        cuda = "CUDA" in lacking[0]["built_with"]
        effect = "gradients go through the CPU" if cuda else "the scripts train on the CPU"
        cause = f"There is a GPU for {named(lacking)}, but Horovod has no NCCL, so {effect}."
        fix = "Build it with `hvdbook setup FRAMEWORK --gpu`, or HOROVOD_GPU_OPERATIONS=NCCL."
        yield Finding("warning", "no-nccl", cause, fix)
    bare = [r for r in ranks if not r["gpu"] and r["gpu_trouble"]]
    for trouble, group in grouped((rank["gpu_trouble"], rank) for rank in bare).items():
        if with_a_gpu or "CUDA" in group[0]["built_with"]:
            cause = f"There is no GPU for {named(group)}: {trouble}."
            fix = "Ask the scheduler for GPUs, and check the driver's version. Or pass --no-cuda."
            yield Finding("error", "no-gpu", cause, fix)
