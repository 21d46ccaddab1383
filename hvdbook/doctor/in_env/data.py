"""Whether each rank can read the data, and how fast."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hvdbook.doctor.in_env.ranks import LATE_SECONDS, grouped, named
from hvdbook.findings import Finding

# A rank stops reading at the first of these.
READ_SECONDS = 3
READ_BYTES = 256_000_000
READ_FILES = 1000


def files_under(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    if not top.is_dir():
        yield top
        return
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def read_some(top: Path, result: dict) -> None:
    started = time.perf_counter()
    try:
        for path in islice(files_under(top), READ_FILES):
            with path.open("rb", buffering=0) as file:
                with contextlib.suppress(OSError):  # the disk's speed is wanted, not the cache's
                    os.posix_fadvise(file.fileno(), 0, READ_BYTES, os.POSIX_FADV_DONTNEED)
                while chunk := file.read(2**20):
                    result["bytes"] += len(chunk)
                    if result["bytes"] > READ_BYTES or time.perf_counter() > started + READ_SECONDS:
                        return
    except OSError as error:
        result["error"] = str(error)


def measure_reading(top: Path) -> dict:
    """Reads in a thread, because a dead mount would block forever."""
    result: dict = {"bytes": 0, "error": None}
    reader = threading.Thread(target=read_some, args=(top, result), daemon=True)
    started = time.perf_counter()
    reader.start()
    reader.join(READ_SECONDS + LATE_SECONDS)
    seconds = time.perf_counter() - started
    if reader.is_alive():
        result["error"] = f"{top} did not respond within {seconds:.0f} s"
    elif not (result["bytes"] or result["error"]):
        result["error"] = f"{top} contains no data"
    return {**result, "seconds": seconds, "mb_per_second": result["bytes"] / seconds / 1e6}


def check_data(ranks: list[dict]) -> Iterator[Finding]:
    for error, group in grouped((r["data"]["error"], r) for r in ranks if r["data"]).items():
        if error:
            cause = f"The data cannot be read by {named(group)}: {error}."
            fix = "Copy or mount the data at that path on every host."
            yield Finding("error", "data-missing", cause, fix)
