"""Copies a skeleton, and the data that it starts on, to a folder of the user's."""

from __future__ import annotations

import os
from pathlib import Path

from hvdbook.catalog import ROOT, SAMPLE, Notebook, Script
from hvdbook.errors import UserError
from hvdbook.files import write_new


def copy_skeleton(script: Script, folder: Path) -> Path:
    """Returns the copy's path. A second skeleton can share the folder, and the sample in it."""
    # A notebook finds the sample in ../data, as it does in the project.
    target = folder / ("notebooks" if isinstance(script, Notebook) else "") / script.path.name
    if os.path.lexists(target):
        raise UserError(f"{target} exists, and nothing is overwritten. Choose another folder.")
    sample = (ROOT / SAMPLE).iterdir() if script.uses_sample else ()
    files = {folder / SAMPLE / path.name: path.read_bytes() for path in sample}
    write_new({**files, target: script.path.read_bytes()})
    return target
