"""Runs a command so that nothing it starts outlives it. Linux only."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdbook.errors import Interrupted

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
GRACE_SECONDS = 10  # Horovod gives its ranks 5 between SIGTERM and SIGKILL
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def raise_on_signals() -> None:
    """Turn the first stop signal into Interrupted; later ones must not cut the clean-up short."""
    first = True

    def handler(signum: int, _frame: object) -> None:
        nonlocal first
        if first:
            first = False
            raise Interrupted(signum)

    for name in STOP_SIGNALS:
        signum = getattr(signal, name, None)
        if signum and signal.getsignal(signum) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signum, handler)


def descendants() -> list[int]:
    """The ids of all living processes below this one."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(pid))
    found = [os.getpid()]
    for member in found:
        found += children.get(member, [])
    return found[1:]


def send(pids: Sequence[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signum)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask the command to stop, then whatever it leaves; kill what is still there in the end."""
    deadline = time.monotonic() + GRACE_SECONDS
    try:
        process.terminate()  # a launcher passes this on, to other hosts too
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        send(descendants(), signal.SIGTERM)
        while descendants() and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        while (left := descendants()) and time.monotonic() < deadline + GRACE_SECONDS:
            send(left, signal.SIGKILL)
            time.sleep(0.02)
        process.poll()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # collect the adopted
                pass


@contextlib.contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command. Leaving the block, for any reason, ends all that it started."""
    prctl = ctypes.CDLL(None).prctl
    # Horovod puts each rank in a session of its own, out of reach of a signal to the group.
    # As a subreaper this process adopts orphans, so they stay among its descendants.
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    process = subprocess.Popen(
        command,
        start_new_session=True,  # Ctrl-C comes here alone, and is passed on once
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),  # covers SIGKILL
        **options,
    )
    try:
        yield process
    finally:
        stop(process)


def exit_status(returncode: int) -> int:
    """As a shell reports it: 128 + N for a process that signal N ended."""
    return 128 - returncode if returncode < 0 else returncode
