"""A run's output folder: its lock, and its metrics.jsonl."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import json
import os
import sys
from pathlib import Path
from typing import BinaryIO

from hvd_utils.files import first_cause, using

METRICS = "metrics.jsonl"
LOCKED: dict[Path, BinaryIO] = {}


def lock_folder(folder: Path) -> None:
    """Keep other jobs out. The lock is freed when this process ends, even if it is killed."""
    path = folder.resolve() / METRICS
    if path in LOCKED:  # a notebook may run a script twice
        LOCKED[path].close()
    with using(folder, "Check --output-dir."):
        folder.mkdir(parents=True, exist_ok=True)
        file = LOCKED[path] = path.open("ab")
    atexit.register(file.close)  # if left open, the file would crash Python 3.9 at exit
    os.register_at_fork(after_in_child=file.close)  # or a forked worker could keep the lock
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another job is writing to {folder}. Wait for it, or change --output-dir.")
    except OSError as error:  # some cluster file systems have no locks
        print(f"Cannot lock {folder} ({error.strerror}). Start no other job there.", flush=True)


def has_epochs(folder: Path) -> bool:
    """Whether metrics.jsonl holds anything but the lines that --evaluate writes."""
    path = folder / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    return not all(line.startswith(b'{"val_') and line.endswith(b"\n") for line in lines)


def append_metrics(folder: Path, metrics: dict) -> bool:
    """Append a line to metrics.jsonl unless it is already there. Return whether it was new."""
    path = folder / METRICS
    line = json.dumps(metrics).encode() + b"\n"
    text = path.read_bytes() if path.exists() else b""
    whole_lines = text[: text.rfind(b"\n") + 1]  # a kill may have truncated the last line
    is_new = line not in whole_lines.splitlines(keepends=True)
    try:
        with path.open("ab") as file:
            file.truncate(len(whole_lines))
            if is_new:
                file.write(line)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, len(whole_lines))
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Its earlier lines are kept.")
    return is_new
