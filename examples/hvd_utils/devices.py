"""Chooses a rank's GPU and its half precision, and says where the job runs."""

from __future__ import annotations

from pathlib import Path

from hvd_utils import ranks


def choose_gpu(gpus: int, local_rank: int) -> int | None:
    """This rank's GPU. A scheduler may show each rank only one GPU, which is then number 0."""
    return local_rank % gpus if gpus else None


def log_devices(gpu: int | None, threads: int, no_cuda: bool) -> None:
    device = "CPU" if gpu is None else "GPU"
    ranks.log(f"{ranks.size()} rank(s) on {device}, {threads} thread(s) each")
    if gpu is None and not no_cuda:
        has_cuda = ranks.backend().cuda_built()
        why = "no GPU was found" if has_cuda else "Horovod was built without CUDA"
        ranks.log(f"Using the CPU: {why}.")


def choose_half_precision(gpu_capability: tuple[int, int] | None) -> str:
    """bfloat16 has the range of float32, and so it is chosen if all ranks' devices have it."""
    if gpu_capability:
        has_bfloat16 = gpu_capability >= (8, 0)  # an A100 or newer
    else:
        has_bfloat16 = "bf16" in Path("/proc/cpuinfo").read_text()
    name = "bfloat16" if all(ranks.gather(has_bfloat16, "bfloat16")) else "float16"
    ranks.log(f"Mixed precision uses {name}.")
    return name
