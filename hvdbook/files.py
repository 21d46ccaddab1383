"""The package's own folder, and helpers that write files safely."""

from __future__ import annotations

import contextlib
import gc
import io
import os
from collections.abc import Mapping
from pathlib import Path

from hvdbook.errors import UserError

PACKAGE = Path(__file__).resolve().parent


def write_new(files: Mapping[Path, bytes]) -> None:
    """Skips files that already have the right content. Writes nothing if any has other content.

    Files are renamed into place only after all are written, so a failure leaves no partial file.
    """
    missing = [path for path in files if not os.path.lexists(path)]
    for path in files:
        if path not in missing and not (path.is_file() and path.read_bytes() == files[path]):
            raise UserError(
                f"{path} exists with different content, and will not be overwritten. "
                "Move it away, or choose another folder."
            )
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.part") for path in missing}
    for path in drafts:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for path, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(files[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def flush_text_files() -> None:
    """Flushes all open text files, which a script may leave unflushed until Python exits."""
    for file in gc.get_objects():
        if type(file) is io.TextIOWrapper:
            with contextlib.suppress(ValueError, OSError):  # it is closed
                file.flush()
