"""One execution of one cell on all ranks, which ends even if the ranks are deadlocked."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable

from hvdbook.lab.in_env.job import Job, Message
from hvdbook.lab.in_env.transcript import Content, Transcript

FLUSH_SECONDS = 0.5  # long enough for a short cell's output to come in the order of the ranks
PATIENCE_SECONDS = 2  # for a rank to react to an interrupt
# Horovod's stall warning: two lines of text, and then a line for each missing rank.
STALL_WARNING = re.compile(r"One or more tensors were submitted|^Missing ranks:")
MISSING_RANK = re.compile(r"(\d+)!?: \[(.+)\]$")
NO_INPUT = "input() does not work on several ranks. Put the value in the cell instead."


class RanksLost(Exception):
    """The job has ended, or must be ended. The text says why."""


def named(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


class Cell:
    def __init__(self, job: Job, transcript: Transcript) -> None:
        self.job = job
        self.transcript = transcript
        self.request_ids: dict[int, str] = {}
        self.replies: dict[int, Content] = {}
        self.idle: set[int] = set()
        self.stalls: set[str] = set()
        self.interrupts: list[float] = []  # when each came
        self.has_offered_restart = False
        self.flushed_at = time.monotonic()
        self.is_in_stall_warning = False

    @property
    def running(self) -> set[int]:
        finished = self.idle & self.replies.keys()
        return {rank.number for rank in self.job.ranks} - finished

    @property
    def reply(self) -> Content:
        """The reply of the first rank that failed, or else that of rank 0."""
        failures = (reply for reply in self.replies.values() if reply["status"] != "ok")
        return next(failures, self.replies[0])

    def send(self, code: str, **options: object) -> None:
        for rank in self.job.ranks:
            self.request_ids[rank.number] = rank.client.execute(
                code, allow_stdin=False, stop_on_error=False, **options
            )

    def interrupt(self) -> None:
        self.interrupts.append(time.monotonic())
        for rank in self.job.ranks:
            rank.interrupt()

    def follow(self) -> None:
        """Takes in what has happened since the last call."""
        has_ended = self.job.has_ended  # asked first, so that the ranks' last words are read
        exited = [rank.number for rank in self.job.ranks if rank.has_exited]
        for rank in self.job.ranks:
            for message in rank.new_messages():
                self.note_message(rank.number, message)
        for writer, line in self.job.new_log_lines():
            self.note_log_line(writer, line)
        if not self.running or time.monotonic() - self.flushed_at > FLUSH_SECONDS:
            self.transcript.flush()
            self.flushed_at = time.monotonic()
        if has_ended and self.running:
            who = named(exited) if exited else "the launcher"
            raise RanksLost(f"The process of {who} has ended. It may have run out of memory.")
        if self.interrupts and self.running:
            self.deal_with_ranks_that_do_not_stop()

    def note_message(self, rank: int, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        is_for_this_cell = message["parent_header"].get("msg_id") == self.request_ids.get(rank)
        if kind == "execute_reply" and is_for_this_cell:
            self.replies[rank] = content
        elif kind == "status" and is_for_this_cell and content["execution_state"] == "idle":
            self.idle.add(rank)
        elif kind == "error" and content["ename"] == "StdinNotImplementedError":
            self.transcript.add(rank, kind, {**content, "traceback": [NO_INPUT]})
        else:
            self.transcript.add(rank, kind, content)

    def note_log_line(self, rank: int | None, line: str) -> None:
        if rank is None:
            self.transcript.say(line.rstrip())
        elif STALL_WARNING.search(line):
            self.is_in_stall_warning = True
        elif self.is_in_stall_warning and (missing := MISSING_RANK.match(line)):
            self.report_stall(int(missing[1]), missing[2])
        else:
            self.transcript.add(rank, "stream", {"name": "stderr", "text": line})

    def report_stall(self, missing: int, collectives: str) -> None:
        """Horovod repeats its warning every few seconds. This says each thing once."""
        if missing in self.running:
            reason = "It is still running this cell, so it is slow, or waits in another collective."
        elif self.replies[missing]["status"] == "ok":
            reason = "It has finished this cell without making that call."
        else:
            reason = "It has left this cell with an error."
        report = f"Stall: rank {missing} is missing from {collectives}. {reason}"
        if report not in self.stalls:
            self.stalls.add(report)
            self.transcript.say(f"{report}\nTo stop waiting, interrupt the kernel.")

    def deal_with_ranks_that_do_not_stop(self) -> None:
        """Python cannot interrupt a collective. Only the end of the process frees such a rank."""
        if time.monotonic() - self.interrupts[0] < PATIENCE_SECONDS:
            return
        stuck = named(self.running)
        if self.stalls:
            raise RanksLost(f"A collective cannot be interrupted, and {stuck} waited in one.")
        if self.interrupts[-1] - self.interrupts[0] > PATIENCE_SECONDS:
            raise RanksLost(f"Two interrupts did not stop {stuck}.")
        if not self.has_offered_restart:
            self.has_offered_restart = True
            self.transcript.say(f"Still waiting for {stuck}. Interrupt again to restart all ranks.")
