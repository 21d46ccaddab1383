"""The kernel that JupyterLab talks to. It runs no code itself, and passes each request on."""

from __future__ import annotations

import contextlib
import platform
import signal
import time
from collections import defaultdict
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

from hvdbook import __version__
from hvdbook.lab.in_env.cell import Cell
from hvdbook.lab.in_env.job import Job
from hvdbook.lab.in_env.stopper import RanksLost
from hvdbook.lab.in_env.transcript import Content, Transcript

POLL_SECONDS = 0.01
ANSWER_SECONDS = 5  # for a completion or a tooltip
AFTER_A_LOSS = "All ranks were restarted, and their variables are gone. Run the cells above again."
MODELS_DIFFER = (
    "This cell was cut short, and the ranks' weights differ in: {}.\n"
    "If they should be equal, broadcast them and the optimizer's state before you train on."
)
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
    differing: dict[str, set[tuple]]  # the checksums of the models that have been named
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
        request = {
            "code": code,
            "silent": silent,
            "store_history": store_history,
            "user_expressions": user_expressions or {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        try:
            cell = self.run_on_all_ranks(transcript, "execute_request", request)
            reply = cell.reply
            if cell.has_cut_off_collectives:
                self.recover_from(cell)
        except RanksLost as loss:
            transcript.flush()
            reply = self.restart_the_ranks(str(loss))
        return {**reply, "execution_count": self.execution_count}

    def run_on_all_ranks(self, transcript: Transcript, kind: str, request: Content) -> Cell:
        cell = Cell(self.job, transcript)
        self.wait_for_the_ranks(cell)
        self.job.board.start_a_cell(self.execution_count)
        cell.send(kind, request)
        while cell.running:
            self.poll_cell(cell)
        return cell

    def recover_from(self, cell: Cell) -> None:
        """Starts Horovod again in the same processes, so that the variables are kept."""
        replies = self.run_on_all_ranks(cell.transcript, "recover_request", {}).replies
        checksums = defaultdict(set)
        for reply in replies.values():
            if reply["status"] != "ok":
                raise RanksLost(f"Horovod could not be started again: {reply['evalue']}")
            for model, checksum in reply["checksums"].items():
                checksums[model].add(tuple(checksum))
        differing = {model: seen for model, seen in checksums.items() if len(seen) > 1}
        models = [model for model in differing if differing[model] != self.differing.get(model)]
        self.differing = differing
        if models:
            cell.transcript.say(MODELS_DIFFER.format(", ".join(models)))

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
            cell.stopper.interrupt(cell.running)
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
    relay.differing = {}
    try:
        app.start()
    finally:
        relay.job.finish()
