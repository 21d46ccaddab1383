"""Runs a command so that nothing it starts outlives it. Linux only."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdbook.errors import Interrupted, UserError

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


def descendants(ancestor: int | None = None) -> list[int]:
    """The ids of all living processes below that one, or below this one."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(pid))
    found = [ancestor or os.getpid()]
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
            while os.waitpid(-1, os.WNOHANG)[0]:  # reap adopted orphans
                pass


@contextlib.contextmanager
def passing_on_ctrl_z(process: subprocess.Popen[bytes], can_suspend: bool) -> Iterator[None]:
    def suspend(_signum: int, _frame: object) -> None:
        if not can_suspend:
            os.write(2, b"\nhvdbook: the job keeps running: remote ranks cannot be suspended.\n")
            return
        # The launcher itself only waits. It stays awake, to end the rest if we are killed.
        workers = [pid for pid in descendants() if pid != process.pid]
        send(workers, signal.SIGSTOP)
        try:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)  # returns after fg or bg
        finally:
            signal.signal(signal.SIGTSTP, suspend)
            send(workers, signal.SIGCONT)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            earlier = signal.signal(signal.SIGTSTP, suspend)
            stack.callback(signal.signal, signal.SIGTSTP, earlier)
        yield


@contextlib.contextmanager
def supervised(
    command: Sequence[str], *, can_suspend: bool = True, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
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
        with passing_on_ctrl_z(process, can_suspend):
            yield process
    finally:
        stop(process)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Delays stop signals until the end of the block."""
    earlier = signal.pthread_sigmask(
        signal.SIG_BLOCK, map(signal.Signals.__getitem__, STOP_SIGNALS)
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def in_a_child_that_outlives_a_kill(action: Callable[[], int]) -> int:
    """Returns the action's exit status. If this process is killed, the action still cleans up."""

    def run() -> None:
        os.setsid()  # out of reach of a signal to the group
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
        with contextlib.suppress(Interrupted, BrokenPipeError):
            try:
                status = action()
            except BrokenPipeError:
                raise
            except (UserError, OSError) as error:
                print(f"hvdbook: {error}", file=sys.stderr)
                status = 1
            sys.stdout.flush()
            sys.exit(status)
        os._exit(128 + signal.SIGTERM)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        child.join()
    finally:
        child.terminate()
        child.join()
    return exit_status(child.exitcode or 0)


def exit_status(returncode: int) -> int:
    """As a shell reports it: 128 + N for a process that signal N ended."""
    return 128 - returncode if returncode < 0 else returncode
