"""A Horovod job in which every rank is an IPython kernel."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import zmq
from jupyter_client.blocking import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from hvdbook.lab.in_env.board import Board
from hvdbook.processes import supervised

Message = dict[str, Any]

STALL_WARNING_SECONDS = "5"
EXIT_SECONDS = 1.5  # Jupyter gives a kernel 2.5 s to shut down
LAUNCHERS_TAG = re.compile(r"\[(\d+)\]<std(?:out|err)>:")
MESSAGES_AT_ONCE = 500  # so that a rank that never stops printing can be interrupted
KERNEL = Path(__file__).with_name("kernel.py")
# The shell's $0 is Python, and $1 the kernel. Without capture_fd_output, what Horovod's C++
# writes goes to the launcher's log, where the relay can read it.
START_A_RANK = """
echo $$ > "$HVDBOOK_LAB_JOB/$HOROVOD_RANK.pid"
exec "$0" "$1" -f "$HVDBOOK_LAB_JOB/$HOROVOD_RANK.json" \
    --IPKernelApp.capture_fd_output=False --HistoryManager.enabled=False
"""


class Rank:
    def __init__(self, number: int, folder: Path) -> None:
        self.number = number
        self.pid_file = folder / f"{number}.pid"
        self.process: psutil.Process | None = None
        # Unix sockets in a private folder, which neither the network nor other users can reach.
        connection_file, _ = write_connection_file(
            str(folder / f"{number}.json"),
            transport="ipc",
            ip=str(folder / str(number)),
            key=os.urandom(32).hex().encode(),
        )
        self.client = BlockingKernelClient(connection_file=connection_file)
        self.client.load_connection_file()
        self.client.context.setsockopt(zmq.RCVHWM, 0)  # or a full queue would drop output
        self.client.start_channels(stdin=False, hb=False)

    def connect(self) -> bool:
        """Returns False if the rank's kernel does not answer yet."""
        if self.process is None:
            with contextlib.suppress(RuntimeError, psutil.NoSuchProcess):
                self.client.wait_for_ready(timeout=0.5)
                self.process = psutil.Process(int(self.pid_file.read_text()))
        return self.process is not None

    @property
    def has_exited(self) -> bool:
        return self.process is not None and not self.process.is_running()

    def interrupt(self) -> None:
        if self.process:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.process.send_signal(signal.SIGINT)

    def request(self, kind: str, content: Message) -> str:
        """Returns the request's id."""
        message = self.client.session.msg(kind, content)
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def release(self) -> None:
        self.client.control_channel.send(self.client.session.msg("release_request", {}))

    def new_messages(self) -> Iterator[Message]:
        for channel in (self.client.iopub_channel, self.client.shell_channel):
            for _ in range(MESSAGES_AT_ONCE):
                if not channel.msg_ready():
                    break
                yield channel.get_msg()


class Job:
    def __init__(self, size: int) -> None:
        self.resources = contextlib.ExitStack()
        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.board = Board(folder, size)
        self.resources.callback(self.board.file.close)
        self.ranks = [Rank(number, folder) for number in range(size)]
        for rank in self.ranks:
            self.resources.callback(rank.client.stop_channels)

        variables = {"HOROVOD_STALL_CHECK_TIME_SECONDS": STALL_WARNING_SECONDS, **os.environ}
        variables["HVDBOOK_LAB_JOB"] = str(folder)
        variables.pop("JPY_PARENT_PID", None)  # Jupyter is the relay's parent, and not a rank's
        horovodrun = str(Path(sys.executable).with_name("horovodrun"))
        command = [horovodrun, "--gloo", "-np", str(size), "sh", "-c", START_A_RANK]
        # A file and not a pipe, which could fill up between two cells and block the ranks.
        with (folder / "log").open("w") as log:
            self.launcher = self.resources.enter_context(
                supervised(
                    [*command, sys.executable, str(KERNEL)],
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            )
        self.log = self.resources.enter_context((folder / "log").open("rb"))
        self.is_connected = False

    def connect(self) -> bool:
        """Returns False if some rank does not answer yet."""
        if not self.is_connected and all(rank.connect() for rank in self.ranks):
            self.log.seek(0, os.SEEK_END)  # past the kernels' greetings
            self.is_connected = True
        return self.is_connected

    @property
    def has_ended(self) -> bool:
        return self.launcher.poll() is not None or any(rank.has_exited for rank in self.ranks)

    def new_log_lines(self) -> Iterator[tuple[int | None, str]]:
        """Each line with the rank that wrote it, or with None if it is the launcher's own."""
        for raw in self.log:
            line = raw.decode(errors="replace")
            if tag := LAUNCHERS_TAG.match(line):
                yield int(tag[1]), line[tag.end() :]
            else:
                yield None, line

    def finish(self) -> None:
        """Lets idle ranks exit by themselves, so that Python closes their open files."""
        if not self.has_ended:
            for rank in self.ranks:
                rank.client.shutdown()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.launcher.wait(EXIT_SECONDS)
        self.kill()

    def kill(self) -> None:
        self.resources.close()
