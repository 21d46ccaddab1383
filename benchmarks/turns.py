"""Keeps several jobs alive, and lets them take turns, an epoch each.

A shared machine's speed changes within seconds, which is less than a launch takes. Consecutive
epochs see about the same machine speed. A job sleeps while it waits for its turn.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from hvdbook.errors import Interrupted, UserError
from hvdbook.launch import launcher
from hvdbook.measure import trials

GATE = Path(__file__).resolve().with_name("gate.py")
PATIENCE_SECONDS = 1800


class Player:
    """A job on two ranks. It has a process of its own, as a job's end stops all descendants."""

    def __init__(self, job: launcher.Job, apart: bool, log: Path, address: str):
        self.ranks, self.log = job.ranks, log
        self.held: list[socket.socket] = []
        self.gate = socket.socket(socket.AF_UNIX)
        self.gate.bind(address)
        self.gate.listen()
        self.outcome, self.reply = multiprocessing.Pipe(duplex=False)
        job = replace(job, runner=[str(GATE), address])
        self.process = multiprocessing.get_context("fork").Process(
            target=self.play, args=(job, apart)
        )
        self.process.start()

    def play(self, job: launcher.Job, apart: bool) -> None:
        with contextlib.suppress(Interrupted):
            try:
                self.reply.send(trials.run(job, self.log, 2, apart))
            except UserError as error:
                self.reply.send(str(error))

    def release(self) -> None:
        while self.held:
            with self.held.pop() as connection:
                connection.send(b"!")

    def take_turn(self) -> None:
        self.release()
        while len(self.held) < self.ranks:
            if self.gate not in wait([self.gate, self.process.sentinel], PATIENCE_SECONDS):
                self.result(0)
                raise UserError(f"a job ended before its last turn. Log: {self.log}")
            self.held.append(self.gate.accept()[0])

    def result(self, seconds: float = PATIENCE_SECONDS) -> trials.Trial:
        self.release()
        wait([self.outcome, self.process.sentinel], seconds)
        found = self.outcome.recv() if self.outcome.poll() else f"no result. Log: {self.log}"
        if isinstance(found, str):
            raise UserError(found)
        return found

    def close(self) -> None:
        self.process.terminate()
        self.process.join()
        self.gate.close()


def play(jobs: Sequence[tuple[launcher.Job, bool, Path]], epochs: int) -> list[trials.Trial]:
    """Each job comes with whether its ranks run without communicating, and with its log."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        players = []
        for number, (job, apart, log) in enumerate(jobs):
            job = replace(job, arguments=[*job.arguments, f"--epochs={epochs}"])
            players.append(player := Player(job, apart, log, f"{folder}/{number}"))
            stack.callback(player.close)
            player.take_turn()  # its start
        results = {}
        for epoch, player in trials.interleaved(players, epochs):
            if epoch < epochs:
                player.take_turn()
            else:
                results[player] = player.result()
        return [results[player] for player in players]
