"""Guards and output for an elastic job, in which any worker may leave or become rank 0.

`state` is Horovod's elastic state. It holds the output `folder`, the `history` of each finished
epoch's metrics, and the number of samples that are `done` in this epoch.
"""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from hvd_utils import guards, ranks
from hvd_utils.recipes import check_metrics, files_in_the_way, log_epoch, open_folder


def claim_gpu(gpu: int | None) -> None:
    """Exit if another worker has this GPU. Unlike guards.check_launch, this uses no collective.

    On a shared GPU, NCCL would fail, and Horovod would retry for ever.
    """
    sys.excepthook = guards.show_error
    guards.check_size("horovodrun")
    if gpu is None:
        return
    job = os.getenv("HOROVOD_GLOO_RENDEZVOUS_PORT") or os.getppid()
    address = f"\0horovod-{job}-{guards.gpu_uuid(gpu)}"  # only one process per host can bind it
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(address)
    except OSError:
        sys.exit("Another worker has this GPU, so this one leaves. Or pass --no-cuda.")
    atexit.register(claim.close)


def check_workers(state: Any, *outputs: str) -> None:
    """Exit if a new job would overwrite a run. `outputs` names the files that the script writes.

    The job continues when one worker exits, so all workers must agree to end it.
    """
    mine = "" if state.history else files_in_the_way(state.folder, *outputs)
    names = max(ranks.gather(mine, "used"))
    if names:
        why = "an earlier job's, or this job's if every worker that held its state has left"
        sys.exit(f"{state.folder} holds a run already ({names}): {why}. Change --output-dir.")
    if not state.history and not state.done:  # later, a departing rank 0 may hold the lock
        open_folder(state.folder)
    print(f"Process {os.getpid()} is rank {ranks.rank()} of {ranks.size()}.", flush=True)


def write_results(state: Any, save_model: Callable[[Any], None]) -> None:
    """Rank 0 logs the epochs that metrics.jsonl lacks, and calls save_model(state)."""
    if not state.history:
        return
    check_metrics(state.history[-1])  # on every rank, or the others would go on

    def write() -> None:
        for metrics in state.history:
            log_epoch(state.folder, metrics)
        save_model(state)

    ranks.on_rank_0(write, "results")
