"""One execution of one cell on all ranks, which ends even if the ranks are deadlocked."""

from __future__ import annotations

import re
import time

from hvdbook.lab.in_env.job import Job, Message
from hvdbook.lab.in_env.stopper import RanksLost, Stopper
from hvdbook.lab.in_env.transcript import Content, Transcript, named

FLUSH_SECONDS = 0.5  # long enough for a short cell's output to come in the order of the ranks
# Horovod's stall warning: two lines of text, and then a line for each missing rank.
STALL_WARNING = re.compile(r"One or more tensors were submitted|^Missing ranks:")
MISSING_RANK = re.compile(r"(\d+)!?: \[(.+)\]$")
NO_INPUT = "input() does not work on several ranks. Put the value in the cell instead."


class Cell:
    def __init__(self, job: Job, transcript: Transcript) -> None:
        self.job = job
        self.transcript = transcript
        self.request_ids: dict[int, str] = {}
        self.replies: dict[int, Content] = {}
        self.idle: set[int] = set()
        self.stalls: set[str] = set()
        self.failed: set[int] = set()  # such a rank may still wait for its collectives
        self.stopper = Stopper(job, transcript)
        self.flushed_at = time.monotonic()
        self.is_in_stall_warning = False

    @property
    def running(self) -> set[int]:
        finished = self.idle & self.replies.keys()
        return {rank.number for rank in self.job.ranks} - finished

    @property
    def reply(self) -> Content:
        """The reply of the first rank that failed of itself, or else that of rank 0."""
        failures = [reply for reply in self.replies.values() if reply["status"] != "ok"]
        failures.sort(key=lambda reply: reply.get("ename") == "LeftAlone")
        if failures:
            return failures[0]
        if self.stalls and self.job.board.fields.is_released:  # no line waited for the collective
            return {"status": "error", "ename": "Stall", "evalue": "", "traceback": []}
        return self.replies[0]

    @property
    def has_cut_off_collectives(self) -> bool:
        """Even if the cell has caught the exception, an optimizer may hold half of an exchange."""
        fields = self.job.board.fields
        was_cut_short = bool(self.failed) or self.stopper.was_interrupted
        return fields.is_released or (was_cut_short and any(fields.collectives))

    def send(self, kind: str, request: Content) -> None:
        for rank in self.job.ranks:
            self.request_ids[rank.number] = rank.request(kind, request)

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
        if self.running:
            self.stopper.follow(self.running, self.failed)

    def note_message(self, rank: int, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        is_for_this_cell = message["parent_header"].get("msg_id") == self.request_ids.get(rank)
        if kind == "error" or (kind == "execute_reply" and content["status"] != "ok"):
            self.failed.add(rank)
        if kind.endswith("_reply") and is_for_this_cell:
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
        report = f"Stall: rank {missing} is missing from {collectives}. "
        if missing in self.failed:
            report += "It has left this cell with an error."
        elif missing in self.running:
            report += "It is still running this cell, so it is slow, or waits elsewhere."
            if not self.stopper.was_interrupted:
                report += "\nTo stop waiting, interrupt the kernel."
        else:
            report += "It has finished this cell without making that call."
        self.stopper.note_a_stall(is_hopeless=missing in self.failed or missing not in self.running)
        if report not in self.stalls:
            self.stalls.add(report)
            self.transcript.say(report)
