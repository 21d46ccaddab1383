"""Runs a shell command for the launcher, passes its output on, and ends it when asked to."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO, TextIO

import psutil
from horovod.runner.common.util._output import Forwarder, Tagger

GRACEFUL_TERMINATION_TIME_S = 5
POLL_SECONDS = 0.05
# Its input ends when the launcher does, even by SIGKILL. It then ends the process group $1.
WATCHDOG = f"""
read -r nothing
kill -TERM "-$1"
kill -CONT "-$1"
sleep {GRACEFUL_TERMINATION_TIME_S}
kill -KILL "-$1"
"""

_running: set[_Command] = set()


def terminate_executor_shell_and_children(pid: int) -> None:
    """Only the shell's own children get SIGTERM: a rank may need its workers to save its state."""
    try:
        shell = psutil.Process(pid)
        children = shell.children()
    except psutil.NoSuchProcess:
        return
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.terminate()
    psutil.wait_procs(children, timeout=GRACEFUL_TERMINATION_TIME_S)
    with contextlib.suppress(psutil.NoSuchProcess):
        shell.suspend()  # so that it starts nothing more
        for process in [*shell.children(recursive=True), shell]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class _Command:
    def __init__(self, command: str, env: Mapping[str, str] | None, private_input: bytes | None):
        self.is_remote = private_input is not None
        self.lost_output: OSError | None = None
        self.shell = subprocess.Popen(
            command + "\nexit $?",  # or bash would give its own place to the last program
            shell=True,
            env=env,
            stdin=subprocess.PIPE if self.is_remote else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.watchdog = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG, "watchdog", str(self.shell.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if private_input is not None:
            arguments = (self.shell.stdin, private_input)
            threading.Thread(target=_feed, args=arguments, daemon=True).start()

    def signal_all(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signum)

    def wait(self, events: Sequence[threading.Event]) -> None:
        """Until it ends, or there is a reason to end it."""
        while self.shell.poll() is None:
            if self.lost_output or any(event.is_set() for event in events):
                return
            time.sleep(POLL_SECONDS)

    def end(self, forwarders: Sequence[Forwarder]) -> None:
        if self.shell.poll() is None:
            terminate_executor_shell_and_children(self.shell.pid)
            self.shell.wait()
        for forwarder in forwarders:
            forwarder.join(GRACEFUL_TERMINATION_TIME_S / len(forwarders))
        if any(forwarder.is_alive() for forwarder in forwarders):
            self.signal_all(signal.SIGTERM)  # a child in the background still holds the output
        for forwarder in forwarders:
            forwarder.finish()
        self.watchdog.kill()
        self.watchdog.communicate()

    @property
    def status(self) -> int:
        if self.lost_output:
            return 128 + signal.SIGPIPE if isinstance(self.lost_output, BrokenPipeError) else 1
        code = self.shell.returncode
        return 128 - code if code < 0 else code


def _feed(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(data)


def _end_the_job(error: OSError) -> None:
    """All of it: an elastic job would carry on with the other workers."""
    commands = [command for command in list(_running) if not command.lost_output]
    for command in commands:
        command.lost_output = error
    if commands and not isinstance(error, BrokenPipeError):
        with contextlib.suppress(OSError):
            print(f"The job is stopped, as its output cannot be written: {error}", file=sys.stderr)


def _suspend(_signum: int, _frame: object) -> None:
    commands = list(_running)
    if any(command.is_remote for command in commands):
        os.write(2, b"\nThe job goes on: ranks on other hosts cannot be suspended.\n")
        return
    for command in commands:
        command.signal_all(signal.SIGSTOP)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)  # returns after fg or bg
    signal.signal(signal.SIGTSTP, _suspend)
    for command in commands:
        command.signal_all(signal.SIGCONT)


def _pass_on_ctrl_z() -> None:
    """Each command has a session of its own, which the terminal's signals do not reach."""
    signal.signal(signal.SIGTSTP, _suspend)


def execute(
    command: str,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    index: int | None = None,
    events: Sequence[threading.Event] | None = None,
    prefix_output_with_timestamp: bool = False,
    _private_input: bytes | None = None,
) -> int:
    """Returns the command's status. Any of the events ends it, and an index tags its lines."""
    running = _Command(command, env, _private_input)
    _running.add(running)
    streams = [
        ("stdout", running.shell.stdout, stdout or sys.stdout),
        ("stderr", running.shell.stderr, stderr or sys.stderr),
    ]
    forwarders = []
    try:
        for name, source, target in streams:
            assert source
            tagger = Tagger(name, index, prefix_output_with_timestamp)
            forwarders.append(Forwarder(source, target, tagger, on_failure=_end_the_job))
            forwarders[-1].start()
        running.wait(events or [])
    finally:
        running.end(forwarders)
        _running.remove(running)
    return running.status
