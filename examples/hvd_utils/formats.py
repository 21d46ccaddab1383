"""The formats of checkpoints. Each one adds entries to the one before.

1. The weights, the optimizer's state and the last epoch's `metrics`.
2. A checksum after the content, and the state of the learning rate under `rates`.
3. `about` the model, the `best` epoch, and the `position` of a run that stopped in mid-epoch.
"""

from __future__ import annotations

import sys
from pathlib import Path

from hvd_utils.files import stored_checksum

FORMAT = 3


def check_format(saved: dict) -> dict:
    if saved.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise ValueError(f"its format is {saved['format']}, and this script reads 1 to {FORMAT}")
    return saved


def check_resumable(path: Path, saved: dict) -> None:
    if not isinstance(saved, dict) or "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


def about(saved: dict) -> dict:
    """What a checkpoint says of its model and its input. Formats 1 and 2 say little."""
    older = {name: saved[name] for name in ("classes", "transform_input") if name in saved}
    return saved.get("about", older)


def check_same_optimizer(saved: str, ours: str) -> None:
    """Refuse to load one kind of optimizer's state into another kind."""
    if saved != ours:
        sys.exit(f"{ours} cannot resume a checkpoint of {saved}. Change --output-dir.")
