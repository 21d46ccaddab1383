"""Brings a job's metrics, errors and model to its driver: the process that started the ranks.

Under Ray and Spark only the driver writes files, because the ranks may not see your disk.
"""

from __future__ import annotations

import contextlib
import io
import json
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hvd_utils.folder import append_metrics
from hvd_utils.metrics import in_words, plain
from hvd_utils.pytorch.files import save_torch
from hvd_utils.recipes import log_epoch


def in_a_worker(train: Callable[..., dict], *arguments: Any) -> dict:
    """Call train. Return the message of a sys.exit, or the launcher would report a crash."""
    try:
        return train(*arguments)
    except SystemExit as stop:
        return {"error": str(stop)}


def save_result(folder: Path, result: dict) -> None:
    """Save rank 0's `weights` and the `history` of its metrics, or exit with its `error`."""
    if "error" in result:
        sys.exit(result["error"])
    save_torch(result["weights"], folder / "model.pt")
    history = plain(result["history"])
    for metrics in history:  # in case the last reports have not arrived
        append_metrics(folder, metrics)
    print(f"Saved in {folder}: {in_words(history[-1])}")


# ---- Metrics through a queue, for Ray ----
@contextlib.contextmanager
def saving_metrics(queue: Any, folder: Path) -> Iterator[None]:
    """Meanwhile, log all metrics that are put into the queue."""

    def save_each() -> None:
        for metrics in iter(queue.get, None):
            log_epoch(folder, metrics)

    saver = threading.Thread(target=save_each, daemon=True)
    saver.start()
    try:
        yield
    finally:
        queue.put(None)
        saver.join()


# ---- Metrics through a rank's output, for Spark ----
def print_metrics(metrics: dict) -> None:
    print(f"metrics={json.dumps(plain(metrics))}", flush=True)


class RanksOutput(io.TextIOBase):
    """Gets each line that a rank prints. Logs those of print_metrics, and shows the rest."""

    def __init__(self, folder: Path):
        self.folder = folder

    def write(self, line: str) -> int:
        _, found, metrics = line.partition("<stdout>:metrics=")
        if found:
            log_epoch(self.folder, json.loads(metrics))
        else:
            print(line, end="", flush=True)
        return len(line)
