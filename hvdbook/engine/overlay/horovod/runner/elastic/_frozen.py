"""Ends a frozen worker of an elastic job, so that the others can go on without it.

After a failure, the launcher waits until each worker has either ended or asked for a new rank.
A frozen worker does neither. One that is merely slow still answers a ping, from another thread.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from horovod.runner.common.util.network import PingRequest
from horovod.runner.elastic.registration import READY

Worker = tuple[str, int]  # its host and its local rank
ROUND_SECONDS = 3
PATIENCE_SECONDS = 15


def answering(clients: dict[Worker, Any]) -> set[Worker]:
    """Those that answer within a round. Each ping has a thread, as it may never return."""
    answered = []

    def ping(worker: Worker) -> None:
        with contextlib.suppress(OSError, EOFError):
            clients[worker]._send(PingRequest())
            answered.append(worker)

    for worker in clients:
        threading.Thread(target=ping, args=[worker], daemon=True).start()
    time.sleep(ROUND_SECONDS)
    return set(answered)


def silent_workers(driver: Any) -> Iterable[Worker]:
    """Those that keep the others waiting, and do not answer while one of the others does."""
    registry = driver._worker_registry
    if not registry.count(READY):
        return []
    answered = answering(dict(driver._worker_clients))
    if not answered & registry.get(READY):  # the job has moved on, or Ctrl-Z has stopped all of it
        return []
    workers = {(slot.hostname, slot.local_rank) for slot in driver._rank_assignments.values()}
    return workers - answered - set(registry.get_recorded_slots())


def watch(driver: Any) -> None:
    silence: Counter[Worker] = Counter()  # in seconds
    while not driver._shutdown.wait(0.1):
        silence = Counter({each: silence[each] + ROUND_SECONDS for each in silent_workers(driver)})
        for (host, local_rank), seconds in silence.items():
            # A worker cannot answer before it has called its elastic function.
            has_started = (host, local_rank) in driver._worker_clients
            patience = PATIENCE_SECONDS if has_started else driver._timeout
            if patience <= seconds < patience + ROUND_SECONDS:
                logging.warning(
                    f"Worker {host}[{local_rank}] has not answered for {seconds} s, while the "
                    "others wait for it. Ending the workers on that host."
                )
                driver._host_manager.get_host_event(host).set()
