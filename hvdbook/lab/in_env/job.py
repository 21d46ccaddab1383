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
from jupyter_client.blocking import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from hvdbook.processes import supervised

Message = dict[str, Any]

STALL_WARNING_SECONDS = "5"
EXIT_SECONDS = 1.5  # Jupyter gives a kernel 2.5 s to shut down
LAUNCHERS_TAG = re.compile(r"\[(\d+)\]<std(?:out|err)>:")
# The shell's $0 is Python, and $1 the job's folder. Without capture_fd_output, what Horovod's C++
# writes goes to the launcher's log, where the relay can read it.
START_A_RANK = """
echo $$ > "$1/$HOROVOD_RANK.pid"
exec "$0" -m ipykernel_launcher -f "$1/$HOROVOD_RANK.json" \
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

    def new_messages(self) -> Iterator[Message]:
        for channel in (self.client.iopub_channel, self.client.shell_channel):
            while channel.msg_ready():
                yield channel.get_msg()


class Job:
    def __init__(self, size: int) -> None:
        self.resources = contextlib.ExitStack()
        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.ranks = [Rank(number, folder) for number in range(size)]
        for rank in self.ranks:
            self.resources.callback(rank.client.stop_channels)

        variables = {"HOROVOD_STALL_CHECK_TIME_SECONDS": STALL_WARNING_SECONDS, **os.environ}
        variables.pop("JPY_PARENT_PID", None)  # Jupyter is the relay's parent, and not a rank's
        horovodrun = str(Path(sys.executable).with_name("horovodrun"))
        command = [horovodrun, "--gloo", "-np", str(size), "sh", "-c", START_A_RANK]
        # A file and not a pipe, which could fill up between two cells and block the ranks.
        with (folder / "log").open("w") as log:
            self.launcher = self.resources.enter_context(
                supervised(
                    [*command, sys.executable, str(folder)],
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
