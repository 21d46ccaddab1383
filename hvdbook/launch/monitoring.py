"""Supervises a running job: forwards its output, and makes sure that it ends."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hvdbook.errors import UserError
from hvdbook.processes import GRACE_SECONDS, descendants, exit_status, send, supervised

KEPT_BYTES = 200_000
POLL_SECONDS = 0.05
LOOK_SECONDS = 5  # between checks for processes that the ranks have left behind
STDOUT, STDERR = 1, 2


class Outcome(NamedTuple):
    status: int
    last_errors: str  # the end of its stderr, if that was asked for


class Relay:
    """Copies a pipe to one of our streams. Keeps reading if a write fails, so the job can end."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.outlet, self.inlet = os.pipe()
        self.kept = b""
        self.failure: OSError | None = None

    def fileno(self) -> int:
        return self.outlet

    def pass_on_a_chunk(self) -> bool:
        """False at the end of the output."""
        chunk = os.read(self.outlet, 65536)
        self.kept = (self.kept + chunk)[-KEPT_BYTES:]
        unwritten = chunk
        try:
            while unwritten and not self.failure:
                unwritten = unwritten[os.write(self.target, unwritten) :]
        except OSError as error:
            self.failure = error
        return bool(chunk)

    def pass_on_the_rest(self) -> None:
        while self.pass_on_a_chunk():
            pass
        os.close(self.outlet)


def relays_for(keeps_errors: bool) -> dict[str, Relay]:
    """We relay the output because some launchers hang on a closed pipe or a full disk."""
    relays = {}
    if not os.isatty(STDOUT):
        relays["stdout"] = Relay(STDOUT)
        if os.path.sameopenfile(STDOUT, STDERR):  # one pipe keeps the lines in their order
            relays["stderr"] = relays["stdout"]
    if "stderr" not in relays and (keeps_errors or not os.isatty(STDERR)):
        relays["stderr"] = Relay(STDERR)
    return relays


def wait(process: subprocess.Popen, relays: Sequence[Relay], is_mpirun: bool) -> None:
    """Waits until the job ends, or its output can no longer be written.

    This uses no threads. If we are killed, Linux may send the launcher one SIGTERM per thread,
    and a second SIGTERM makes mpirun exit without ending its ranks.
    """
    looked_at = time.monotonic()
    while process.poll() is None and not any(relay.failure for relay in relays):
        pass_on_what_has_come(relays)
        if is_mpirun and time.monotonic() - looked_at > LOOK_SECONDS:
            end_what_the_ranks_have_left(process)
            looked_at = time.monotonic()


def end_what_the_ranks_have_left(launcher: subprocess.Popen) -> None:
    """mpirun waits for any process that holds a rank's output open, such as a background child."""
    if not descendants(launcher.pid):
        send([pid for pid in descendants() if pid != launcher.pid], signal.SIGKILL)


def let_helpers_end(relays: Sequence[Relay]) -> None:
    """Spark's JVM ends by itself soon after the driver. A signal would cut its clean-up short."""
    deadline = time.monotonic() + GRACE_SECONDS
    while descendants() and time.monotonic() < deadline:
        pass_on_what_has_come(relays)


def pass_on_what_has_come(relays: Sequence[Relay]) -> None:
    readable, _, _ = select.select(relays, [], [], POLL_SECONDS)
    for relay in readable:
        relay.pass_on_a_chunk()


def monitor(
    command: Sequence[str],
    variables: Mapping[str, str],
    *,
    is_mpirun: bool = False,
    is_local: bool = True,
    keeps_errors: bool = False,
    is_driver: bool = False,
) -> Outcome:
    by_stream = relays_for(keeps_errors)
    relays = list(set(by_stream.values()))
    streams: dict[str, Any] = {name: relay.inlet for name, relay in by_stream.items()}
    if is_mpirun:  # if we are killed, a pipe with no reader would end it before it ends its ranks
        streams["pass_fds"] = [relay.outlet for relay in relays]
    patience: float | None = GRACE_SECONDS  # for the ranks' final output, after Ctrl-C
    readers = [threading.Thread(target=relay.pass_on_the_rest, daemon=True) for relay in relays]
    try:
        with supervised(command, env=variables, can_suspend=is_local, **streams) as process:
            try:
                wait(process, relays, is_mpirun)
                if is_driver and process.poll() is not None:
                    let_helpers_end(relays)
            finally:  # the job may write more while it is being ended
                for reader in readers:
                    reader.start()
        patience = None  # a pager may take its time
    finally:
        for relay in relays:
            os.close(relay.inlet)
        for reader in filter(threading.Thread.is_alive, readers):
            reader.join(patience)
    for failure in filter(None, (relay.failure for relay in relays)):
        if isinstance(failure, BrokenPipeError):
            raise failure
        raise UserError(f"stopped the job, as its output cannot be written: {failure.strerror}.")
    last_errors = by_stream["stderr"].kept.decode(errors="replace") if keeps_errors else ""
    return Outcome(exit_status(process.returncode), last_errors)
