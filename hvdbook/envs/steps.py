"""Runs the long commands of a set-up: their output to the log, their progress to the user."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from hvdbook.errors import UserError
from hvdbook.processes import supervised

DISK_FULL = "The disk is full. Make room, or set HVDBOOK_HOME to a folder on a larger disk."
OLD_LIBRARY = (
    "Python loads an older C++ library than the compiler's. For set-up and for every run: "
    "export LD_PRELOAD=$(${CXX:-c++} -print-file-name=libstdc++.so.6)"
)
UNFIT_RELEASE = (
    "This release of the framework has changed something that Horovod relies on. Install one of "
    "the releases that are tested, which docs/how-to/your-environment.md lists, and try again."
)
# Fixes for failures that any step can have, keyed by a pattern in the log.
COMMON_FIXES = {
    "No space left on device|Disk quota exceeded": DISK_FULL,
    "Killed signal terminated program": "The compiler ran out of memory. Free some, and try again.",
    r"GLIBCXX_[\d.]+' not found": OLD_LIBRARY,
    "Horovod's optimizer does not work with": UNFIT_RELEASE,
}
PROGRESS = re.compile(r"^\s*(?:\[ *(\d+%)\]|((?:Collecting|Downloaded) [\w.-]+|Installing))", re.M)


@dataclass(frozen=True)
class Step:
    title: str
    commands: list[list[str]]
    fix: str
    timeout: float = float("inf")


def say(text: str, end: str = "\n") -> None:
    """Prints to stderr, because stdout belongs to the command that runs after the set-up."""
    print(text, end=end, file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def read_from(log: TextIO, offset: int) -> str:
    with open(log.name, "rb") as file:
        file.seek(offset)
        return file.read().decode(errors="replace")


def explain(step: Step, output: str, folder: Path) -> str:
    """A failed step in three lines: what failed, its first error, and the fix."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"(?i)\berror\b[: ]|\wError: ", line)]
    fixes = [fix for sign, fix in COMMON_FIXES.items() if re.search(sign, output)]
    if shutil.disk_usage(folder).free < 2**20:  # too full for the error to reach the log
        fixes.append(DISK_FULL)
    first_error = (errors or lines[-1:] or ["(no output)"])[0][-300:]
    return f"this step failed: {step.title}\n  {first_error}\n{(fixes or [step.fix])[0]}"


def run_step(step: Step, label: str, folder: Path, env: dict[str, str], log: TextIO) -> None:
    """Updates one progress line on a terminal. Elsewhere, prints a line every 30 seconds."""
    live = sys.stderr.isatty()
    wipe, end = ("\r\x1b[K", "") if live else ("", "\n")
    started = time.monotonic()
    say(label, end)
    for command in step.commands:
        print(f"\n$ {shlex.join(command)}", file=log, flush=True)
        offset = os.path.getsize(log.name)
        with supervised(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process:
            while process.returncode is None and time.monotonic() - started < step.timeout:
                try:
                    process.wait(1 if live else 30)
                except subprocess.TimeoutExpired:
                    marks = PROGRESS.findall(read_from(log, offset))
                    state = "".join(marks[-1]).lower() if marks else ""
                    say(
                        f"{wipe}{label}  {clock(time.monotonic() - started)}  {state}".rstrip(), end
                    )
            failed = process.returncode != 0
        if failed:
            say(wipe, "")
            raise UserError(explain(step, read_from(log, offset), folder))
    if live:
        say(f"{wipe}{label}  {clock(time.monotonic() - started)}")


@dataclass
class Progress:
    """Numbers the steps of one set-up."""

    total: int
    log: TextIO
    done: int = 0

    def run(self, steps: Sequence[Step], folder: Path, env: dict[str, str]) -> None:
        for step in steps:
            self.done += 1
            run_step(step, f"  [{self.done}/{self.total}] {step.title}", folder, env, self.log)
