"""Keeps a DataLoader's workers alive while their rank saves after SIGTERM."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable


class OutliveSigterm:
    """A worker_init_fn. A scheduler signals all processes, and a dead worker fails its rank."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None):
        self.worker_init_fn = worker_init_fn
        self.rank_pid = os.getpid()

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=self.exit_if_the_rank_asks, daemon=True).start()
        if self.worker_init_fn:
            self.worker_init_fn(worker)

    def exit_if_the_rank_asks(self) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != self.rank_pid:
            pass
        os._exit(0)
