"""The kernel that JupyterLab talks to. It runs no code itself, and passes each request on."""

from __future__ import annotations

import contextlib
import platform
import signal
import time
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

from hvdbook import __version__
from hvdbook.lab.in_env.cell import Cell, RanksLost
from hvdbook.lab.in_env.job import Job
from hvdbook.lab.in_env.transcript import Content, Transcript

POLL_SECONDS = 0.01
ANSWER_SECONDS = 5  # for a completion or a tooltip
AFTER_A_LOSS = "All ranks were restarted, and their variables are gone. Run the cells above again."
LANGUAGE: Content = {
    "name": "python",
    "version": platform.python_version(),
    "mimetype": "text/x-python",
    "file_extension": ".py",
    "codemirror_mode": {"name": "ipython", "version": 3},
    "pygments_lexer": "ipython3",
    "nbconvert_exporter": "python",
}


class Relay(Kernel):
    implementation = "hvdbook"
    implementation_version = __version__
    banner = "Every cell runs on all ranks of a Horovod job."
    language_info = LANGUAGE

    job: Job
    is_closing = False
    is_interrupted = False

    def pre_handler_hook(self) -> None:
        """An interrupt is meant for the ranks. It must not raise KeyboardInterrupt in the relay."""
        self.saved_sigint_handler = signal.signal(signal.SIGINT, self.note_interrupt)

    def note_interrupt(self, signum: int, frame: object) -> None:
        self.is_interrupted = True

    def publish(self, kind: str, content: Content) -> None:
        self.send_response(self.iopub_socket, kind, content)

    async def do_execute(
        self,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: Content | None = None,
        allow_stdin: bool = False,
        **cell_details: Any,
    ) -> Content:
        self.is_interrupted = False
        transcript = Transcript(self.publish)
        cell = Cell(self.job, transcript)
        try:
            self.wait_for_the_ranks(cell)
            cell.send(
                code, silent=silent, store_history=store_history, user_expressions=user_expressions
            )
            while cell.running:
                self.poll_cell(cell)
            reply = cell.reply
        except RanksLost as loss:
            transcript.flush()
            reply = self.restart_the_ranks(str(loss))
        return {**reply, "execution_count": self.execution_count}

    def wait_for_the_ranks(self, cell: Cell) -> None:
        while not self.job.connect():
            if self.is_interrupted:
                raise RanksLost("The ranks were interrupted as they started.")
            self.poll_cell(cell)

    def poll_cell(self, cell: Cell) -> None:
        time.sleep(POLL_SECONDS)
        if self.is_closing:
            raise RanksLost("The kernel is shutting down.")
        if self.is_interrupted:
            self.is_interrupted = False
            cell.interrupt()
        cell.follow()

    def restart_the_ranks(self, reason: str) -> Content:
        """Returns the cell's reply."""
        self.job.kill()
        if not self.is_closing:
            self.job = Job(len(self.job.ranks))
        error = {"ename": "RanksRestarted", "evalue": reason, "traceback": [reason, AFTER_A_LOSS]}
        self.publish("error", error)
        return {"status": "error", **error}

    async def do_complete(self, code: str, cursor_pos: int) -> Content:
        answer = self.ask_rank_0("complete", code, cursor_pos)
        return answer or await super().do_complete(code, cursor_pos)

    async def do_inspect(
        self, code: str, cursor_pos: int, detail_level: int = 0, omit_sections: Any = ()
    ) -> Content:
        answer = self.ask_rank_0("inspect", code, cursor_pos, detail_level)
        return answer or await super().do_inspect(code, cursor_pos)

    def ask_rank_0(self, request: str, *arguments: object) -> Content | None:
        if self.job.connect():
            ask = getattr(self.job.ranks[0].client, request)
            with contextlib.suppress(TimeoutError):
                return ask(*arguments, reply=True, timeout=ANSWER_SECONDS)["content"]
        return None

    async def do_shutdown(self, restart: bool) -> Content:
        """This runs in another thread than a cell does, so it only leaves a note."""
        self.is_closing = True
        return {"status": "ok", "restart": restart}


def main(ranks: int) -> None:
    app = IPKernelApp.instance(kernel_class=Relay)
    app.initialize()
    relay = app.kernel
    relay.job = Job(ranks)
    try:
        app.start()
    finally:
        relay.job.finish()
