"""Executes a notebook as one rank of a job. Runs inside an environment.

Every rank has a kernel of its own. Rank 0 shows what the cells print, and saves the notebook with
its outputs. A rank whose cell fails says so and exits at once, so that the launcher stops the rest.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import nbformat
from jupyter_client import AsyncKernelManager, LocalProvisioner
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))

from hvdbook.launcher_variables import own_rank

RANK = own_rank()
KERNEL = Path(__file__).with_name("kernel.py")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def say(text: str) -> None:
    if RANK == 0:
        print(text, end="", flush=True)  # one write, as mpirun puts a tag before each


class Rank(NotebookClient):
    def __init__(self, source: Path, target: Path) -> None:
        notebook = nbformat.reads(source.read_text(encoding="utf-8-sig"), as_version=4)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # after a failure, no cell may show an older run's output
                cell.update(outputs=[], execution_count=None)
        self.target, self.sockets = target, tempfile.mkdtemp()
        # This environment's Python, whatever kernels the user has, and no TCP port.
        kernels = KernelSpecManager(kernel_dirs=[])
        super().__init__(
            notebook,
            AsyncKernelManager(
                kernel_spec_manager=kernels, transport="ipc", ip=f"{self.sockets}/k"
            ),
            resources={"metadata": {"path": str(source.parent)}},
            # What Horovod's C++ writes, such as a stall warning, must be seen from any rank.
            extra_arguments=["--IPKernelApp.capture_fd_output=False"],
            record_timing=False,
            coalesce_streams=True,
            on_notebook_start=self.take_signals,
            on_cell_start=self.show_headings,
            on_cell_error=self.check_error,
        )
        spec: Any = self.km and self.km.kernel_spec
        spec.argv = [sys.executable, str(KERNEL), "-f", "{connection_file}"]

    def take_signals(self, notebook: Any) -> None:
        """nbclient's own handlers would end a stopped rank in tracebacks, which bury the cause."""
        for signum in STOP_SIGNALS:
            signal.signal(signum, lambda signum, frame: self.abort(128 + signum))

    def show_headings(self, cell: Any, cell_index: int) -> None:
        if cell.cell_type == "markdown":
            prose = re.sub(r"(?s)```.*?```", "", cell.source)
            say("".join(f"\n{heading}\n" for heading in re.findall(r"(?m)^#+ .*", prose)))

    def output(self, *args: Any, **options: Any) -> Any:
        output = super().output(*args, **options)
        data = getattr(output, "data", {})
        if output and output.output_type == "stream":
            say(output.text)
        elif "image/png" in data and RANK == 0:
            names = (self.target.with_name(f"picture-{n}.png") for n in itertools.count(1))
            path = next(path for path in names if not os.path.lexists(path))
            path.write_bytes(base64.b64decode(data["image/png"]))
            say(f"(a plot: {path})\n")
        elif "text/plain" in data:
            say(data["text/plain"] + "\n")
        return output

    def check_error(self, cell: Any, cell_index: int, execute_reply: dict) -> None:
        if "raises-exception" not in cell.metadata.get("tags", []):
            report = "\n".join(execute_reply["content"].get("traceback", []))
            report = re.sub(r"\x1b\[[0-9;]*m", "", report)  # without its colours
            self.abort(1, f"{report}\nCell {cell_index + 1} failed on rank {RANK}.\n")

    def abort(self, status: int, message: str = "") -> NoReturn:
        """Without asking the kernel, which may be waiting for another rank."""
        for signum in STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        os.write(sys.stderr.fileno(), message.encode(errors="replace"))
        try:
            if self.km and isinstance(kernel := self.km.provisioner, LocalProvisioner):
                with contextlib.suppress(ProcessLookupError):
                    if kernel.pgid:
                        os.killpg(kernel.pgid, signal.SIGKILL)
                self.km.cleanup_connection_file()
            self.finish()
        finally:
            os._exit(status)

    def finish(self) -> None:
        shutil.rmtree(self.sockets, ignore_errors=True)
        if RANK == 0:
            nbformat.write(self.nb, self.target)
            say(f"\nThe notebook, with this run's outputs: {self.target}\n")


def main(source: Path, target: Path) -> None:
    if RANK == 0:
        target.parent.mkdir(parents=True, exist_ok=True)
    rank = Rank(source, target)
    try:
        rank.execute(cleanup_kc=True)
    except DeadKernelError:
        rank.abort(1, f"The kernel of rank {RANK} died. It may have run out of memory.\n")
    rank.finish()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
