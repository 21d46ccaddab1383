"""Writes files so that a crash leaves the old ones intact, and notices damage when reading."""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it


def write_safely(path: Path, write: Callable[[Path], object], checksum: bool = False) -> None:
    """Let `write` fill a temporary file, and then rename that file to `path`."""
    draft = path.with_name(f"partial-{path.name}")
    try:
        write(draft)
        with draft.open("ab") as file:
            if checksum:
                file.write(checksum_line(draft, draft.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception as error:  # each framework raises a different error when the disk is full
        with contextlib.suppress(OSError):
            draft.unlink()
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Any earlier one is kept.")


def first_cause(error: BaseException) -> str:
    """The original error, in one line. Frameworks often raise a second one on closing the file."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error).strip().rpartition("\n")[2]


@contextlib.contextmanager
def using(path: Path, advice: str = "") -> Iterator[None]:
    """Turn an error into a message that names the file. A corrupt file can raise any error."""
    try:
        yield
    except Exception as error:
        sys.exit(f"Cannot use {path}: {str(error).rstrip('.')}. {advice}".strip())


def check_file(path: Path) -> None:
    """Check a file before loading it, because the frameworks load some corrupt files silently."""
    check_not_placeholder(path)
    stored = stored_checksum(path)
    if stored and stored != checksum_line(path, path.stat().st_size - len(stored)):
        raise ValueError("it is damaged, as its checksum does not match")


def check_not_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("it is empty")
    if b"version https://git-lfs" in start:
        raise ValueError("it is only a Git LFS pointer. Run `git lfs pull` to get the file")


def checksum_line(path: Path, length: int) -> bytes:
    """The checksum line for the first `length` bytes of the file."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, 2**20):
            block = file.read(min(2**20, length - start))
            checksum = zlib.crc32(block, checksum)
    return CHECKSUM_LINE % checksum


def stored_checksum(path: Path) -> bytes:
    """The checksum line at the end of the file, or empty bytes if there is none."""
    start = path.stat().st_size - len(CHECKSUM_LINE % 0)
    with path.open("rb") as file:
        file.seek(max(start, 0))
        line = file.read()
    return line if line.startswith(b"\ncrc32 ") else b""
