"""Keeps a DataLoader's workers alive while their rank saves after SIGTERM.

A scheduler signals all the processes of a job, and a dead worker would make its rank fail.
"""

from __future__ import annotations

import copy
import multiprocessing
import os
import signal
import threading
from multiprocessing.context import BaseContext, ForkProcess, ForkServerProcess, SpawnProcess
from multiprocessing.process import BaseProcess


class Worker(BaseProcess):
    """A process that takes SIGTERM only from its rank, and that ends when its rank has ended."""

    def start(self) -> None:
        # The mask is inherited, by a fork server too, so it protects them from their first moment.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def run(self) -> None:
        for watch in (exit_if_the_rank_asks, exit_with_the_rank):
            threading.Thread(
                target=watch, args=[multiprocessing.parent_process()], daemon=True
            ).start()
        super().run()


def exit_if_the_rank_asks(rank: BaseProcess) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank.pid:
        pass
    os._exit(0)


def exit_with_the_rank(rank: BaseProcess) -> None:
    """PyTorch watches only the parent. A fork server, in turn, lives as long as any worker."""
    rank.join()
    os._exit(0)


class ForkWorker(Worker, ForkProcess):
    pass


class ForkServerWorker(Worker, ForkServerProcess):
    pass


class SpawnWorker(Worker, SpawnProcess):
    pass


WORKERS = {"fork": ForkWorker, "forkserver": ForkServerWorker, "spawn": SpawnWorker}


def worker_context(start_method: str) -> BaseContext:
    """A DataLoader's multiprocessing_context, which starts such workers."""
    context = copy.copy(multiprocessing.get_context(start_method))
    context.Process = WORKERS[start_method]  # type: ignore[attr-defined]
    return context
