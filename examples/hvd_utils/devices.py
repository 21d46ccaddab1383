"""Chooses a rank's GPU, and says where the job runs."""

from __future__ import annotations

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
