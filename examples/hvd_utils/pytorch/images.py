"""Sets up the run, the precision and the data loaders of PyTorch's ImageNet script."""

from __future__ import annotations

import multiprocessing
import shutil
import sys
import warnings
from argparse import Namespace

import torch

from hvd_utils import devices, formats, ranks
from hvd_utils.pytorch import run
from hvd_utils.pytorch.weights import restore_input_scaling
from hvd_utils.pytorch.workers import worker_context


class Run(run.Run):
    """Records and restores `transform_input`, a setting of some models that is not a weight."""

    def restore(self, saved: dict) -> None:
        if saved:
            restore_input_scaling(self.model, {"transform_input": False} | formats.about(saved))
        self.about["transform_input"] = getattr(self.model, "transform_input", False)
        super().restore(saved)
        if self.args.use_mixed_precision:  # the scaler often skips the first step, on purpose
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")


def precision_of(args: Namespace, gpu: int | None) -> torch.dtype:
    if not args.use_mixed_precision:
        return torch.float32
    capability = None if gpu is None else torch.cuda.get_device_capability(gpu)
    return getattr(torch, devices.choose_half_precision(capability))


def loader_options(args: Namespace) -> dict:
    """The arguments for a DataLoader with --workers processes."""
    check_shared_memory(args)
    return {
        "num_workers": args.workers,
        "multiprocessing_context": worker_context(start_method()) if args.workers else None,
        "persistent_workers": args.workers > 0,
        "pin_memory": torch.cuda.is_initialized(),
    }


def start_method() -> str:
    """Under MPI on InfiniBand, forking can corrupt memory, so use a fork server there."""
    if not ranks.backend().mpi_enabled():
        return "fork"
    multiprocessing.set_forkserver_preload(["torchvision", "horovod.torch"])
    return "forkserver"


def check_shared_memory(args: Namespace) -> None:
    """Workers pass their batches through /dev/shm, and die with a bus error when it is full."""
    images = max(args.batch_size * args.batches_per_allreduce, args.val_batch_size)
    batches = 2 * args.workers + 1 if args.workers else 0  # each prefetches two; one is in use
    needed = ranks.backend().local_size() * batches * images * args.image_size**2 * 3
    mine = (needed // 10**6, shutil.disk_usage("/dev/shm").free // 10**6)
    for needed_mb, free_mb in ranks.gather(mine, "shared memory"):
        if needed_mb > free_mb:
            sys.exit(
                f"The workers need {needed_mb} MB in /dev/shm, which has {free_mb} MB free. "
                "Give Docker --shm-size or --ipc=host, or lower --workers (0 needs no /dev/shm)."
            )
