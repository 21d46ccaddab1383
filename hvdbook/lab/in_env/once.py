"""Runs a cell's shell commands once, and not once for each rank.

The first rank to reach a command runs it. Any other rank that reaches the same command waits for
it, and takes its result. So a command may also stand under an `if`, or hold the rank's number.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ipykernel.zmqshell
import IPython.core.interactiveshell
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from hvdbook.launcher_variables import PLACEMENT_VARIABLE, RENDEZVOUS_VARIABLE
from hvdbook.wrapping import around

CELL_MAGICS = ("writefile", "bash", "sh", "script")


@contextlib.contextmanager
def outside_the_job() -> Iterator[None]:
    """A script that is started once must not wait for this job's other ranks."""
    patterns = (PLACEMENT_VARIABLE, RENDEZVOUS_VARIABLE)
    names = [name for name in os.environ if any(each.fullmatch(name) for each in patterns)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


class Once:
    def __init__(self, shell: Any, folder: Path, is_seen: bool) -> None:
        """`is_seen` tells whether the user sees what this rank prints."""
        self.shell = shell
        self.folder = folder
        self.is_seen = is_seen
        self.occurrences: Counter[str] = Counter()

    def install(self) -> None:
        """`!command`, `%pip` and aliases such as `%mkdir` all end in these two functions."""
        around(ipykernel.zmqshell, "system", functools.partial(self.run, "system"))
        around(IPython.core.interactiveshell, "getoutput", functools.partial(self.run, "getoutput"))
        for name in CELL_MAGICS:
            magic = self.shell._find_with_lazy_load("cell", name)
            once = functools.wraps(magic)(functools.partial(self.run, name, magic))
            self.shell.register_magic_function(once, "cell", name)

    def run(self, kind: str, original: Callable, *words: str) -> Any:
        command = repr((self.shell.execution_count, os.getcwd(), kind, words))
        self.occurrences[command] += 1
        name = f"{hashlib.sha256(command.encode()).hexdigest()}-{self.occurrences[command]}"
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("a+") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            record.seek(0)
            if stored := record.read():
                return self.replay(json.loads(stored))
            outcome: dict[str, Any] = {}
            try:
                return self.record(functools.partial(original, *words), outcome)
            finally:
                json.dump(outcome, record)

    def record(self, command: Callable[[], Any], outcome: dict[str, Any]) -> Any:
        before = dict(self.shell.user_ns)
        keeps_output = not self.is_seen
        with outside_the_job(), capture_output(keeps_output, keeps_output, False) as output:
            try:
                outcome["result"] = command()
            finally:
                outcome["output"] = output.stdout + output.stderr
        if outcome["result"] == -signal.SIGINT:  # which IPython has kept to itself
            raise KeyboardInterrupt
        outcome["variables"] = {  # as from `%%bash --out NAME`
            name: value
            for name, value in self.shell.user_ns.items()
            if isinstance(value, str) and value is not before.get(name)
        }
        return outcome["result"]

    def replay(self, outcome: dict[str, Any]) -> Any:
        sys.stdout.write(outcome.get("output", ""))
        if "variables" not in outcome:
            raise UsageError("This command has failed on the rank that ran it.")
        self.shell.user_ns.update(outcome["variables"])
        return outcome["result"]
