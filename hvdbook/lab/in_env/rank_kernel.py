"""The kernel of one rank. Beside cells, it takes two requests from the relay."""

from __future__ import annotations

import re
import signal
import sys
import traceback
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell

from hvdbook.lab.in_env.member import LeftAlone, Member
from hvdbook.lab.in_env.transcript import Content

# What a collective raises once this rank, or another, has shut Horovod down.
# TensorFlow garbles that error if a signal has been waiting for the collective to end.
SHUT_DOWN = re.compile(
    "Horovod has been shut down|Horovod has not been initialized|REPLACED BY KeyboardInterrupt"
)
GAVE_UP = "This rank stopped at a collective that another rank did not reach."


class RankShell(ZMQInteractiveShell):
    def showtraceback(self, exc_tuple: Any = None, *args: Any, **options: Any) -> None:
        """A long trace through Horovod would bury the error of the rank that was the cause."""
        kind, error, _ = exc_tuple or sys.exc_info()
        if self.kernel.was_released_with(error):
            self._showtraceback(LeftAlone, GAVE_UP, [GAVE_UP, *self.own_lines(error)])
        elif kind in (LeftAlone, KeyboardInterrupt):
            self._showtraceback(kind, error, [str(error) or kind.__name__, *self.own_lines(error)])
        else:
            super().showtraceback(exc_tuple, *args, **options)

    def forget_the_error(self) -> None:
        """Its frames would keep an old optimizer on this rank alone, which Horovod refuses."""
        for name in ("last_exc", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        self.InteractiveTB.tb = self.last_execution_result = None

    def own_lines(self, error: Any) -> list[str]:
        """The notebook's part of the trace."""
        steps = traceback.walk_tb(error.__traceback__)
        own = [(frame, line) for frame, line in steps if frame.f_globals is self.user_global_ns]
        return [f"    {step.line}" for step in traceback.StackSummary.extract(iter(own))]


class RankKernel(IPythonKernel):
    shell_class = RankShell
    msg_types = [*IPythonKernel.msg_types, "recover_request"]  # noqa: RUF012
    control_msg_types = [*IPythonKernel.control_msg_types, "release_request"]  # noqa: RUF012

    shell: Any
    member: Member

    def pre_handler_hook(self) -> None:
        """Outside a cell's own code, an interrupt would lose the reply."""
        self.saved_sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)

    async def do_execute(self, *args: Any, **options: Any) -> Content:
        fields = self.member.board.fields
        self.shell.execution_count = fields.execution_count
        try:
            reply = await self.run_the_cell(*args, **options)
        except KeyboardInterrupt as interrupt:
            reply = self.fail_with(interrupt)
        try:
            self.member.wait_for_collectives()
        except Exception as error:
            reply = self.fail_with(error) if reply["status"] == "ok" else reply
        if self.was_released_with(reply.get("evalue", "")):
            reply["ename"] = LeftAlone.__name__
        self.shell.forget_the_error()
        fields.has_finished[self.member.rank] = True
        return reply

    async def run_the_cell(self, *args: Any, **options: Any) -> Content:
        try:
            self.member.is_in_a_cell = True
            signal.signal(signal.SIGINT, self.member.take_the_interrupt)
            self.member.take_the_interrupt()  # whose signal may have come too early
            return await super().do_execute(*args, **options)
        finally:
            self.member.is_in_a_cell = False
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def fail_with(self, error: BaseException) -> Content:
        self.shell.showtraceback()
        name = type(error).__name__
        return {"status": "error", "ename": name, "evalue": str(error), "traceback": []}

    def was_released_with(self, error: object) -> bool:
        return self.member.board.fields.is_released and bool(SHUT_DOWN.search(str(error)))

    def release_request(self, stream: Any, ident: Any, parent: Any) -> None:
        """Runs in the control thread, while the main one may wait in a collective."""
        self.member.release_the_others()

    def recover_request(self, stream: Any, ident: Any, parent: Any) -> None:
        try:
            self.member.start_again()
            reply = {"status": "ok", "checksums": self.member.checksums(self.shell.user_ns)}
        except Exception as error:
            reply = self.fail_with(error)
        assert self.session
        self.session.send(stream, "recover_reply", reply, parent, ident)
