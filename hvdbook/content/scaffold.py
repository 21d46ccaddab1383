"""Copies a skeleton, and the data that it starts on, to a folder of the user's."""

from __future__ import annotations

import os
from pathlib import Path

from hvdbook.content.catalog import ROOT, SAMPLE, Notebook, Script
from hvdbook.errors import UserError
from hvdbook.files import write_new


def batch_script(script: Script, kind: str) -> Path:
    if not script.takes("--resume") or script.uses_torchrun:
        raise UserError(
            f"the batch scripts are for Horovod scripts that take --resume, and {script.path.name} "
            "is none. Leave out --slurm."
        )
    return ROOT / "examples" / "slurm" / f"{kind}.sbatch"


def copy_skeleton(script: Script, folder: Path, slurm: str | None = None) -> Path:
    """Returns the copy's path. A second skeleton can share the folder, and the sample in it."""
    # A notebook finds the sample in ../data, as it does in the project.
    target = folder / ("notebooks" if isinstance(script, Notebook) else "") / script.path.name
    if os.path.lexists(target):
        raise UserError(f"{target} exists, and nothing is overwritten. Choose another folder.")
    sample = (ROOT / SAMPLE).iterdir() if script.uses_sample else ()
    files = {folder / SAMPLE / path.name: path.read_bytes() for path in sample}
    if slurm:
        batch = batch_script(script, slurm)
        files[folder / batch.name] = batch.read_bytes()
    write_new({**files, target: script.path.read_bytes()})
    return target
