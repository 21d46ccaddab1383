"""Copies an example and its sample data to the user's folder."""

from __future__ import annotations

import os
from pathlib import Path

from hvdbook.content.catalog import ROOT, Notebook, Script
from hvdbook.errors import UserError
from hvdbook.files import write_new


def batch_script(script: Script, kind: str) -> Path:
    if not script.takes("--resume") or script.uses_torchrun:
        raise UserError(
            f"the batch scripts are for Horovod scripts that take --resume, and {script.path.name} "
            "is not one. Leave out --slurm."
        )
    return ROOT / "examples" / "slurm" / f"{kind}.sbatch"


def copy_skeleton(script: Script, folder: Path, slurm: str | None = None) -> Path:
    """Returns the copy's path. Several examples can share one folder and its sample data."""
    # A notebook finds the sample in ../data, as it does in the project.
    target = folder / ("notebooks" if isinstance(script, Notebook) else "") / script.path.name
    if os.path.lexists(target):
        raise UserError(f"{target} exists, and will not be overwritten. Choose another folder.")
    files = {
        folder / sample / path.name: path.read_bytes()
        for sample in script.samples.values()
        for path in (ROOT / sample).iterdir()
    }
    if slurm:
        batch = batch_script(script, slurm)
        files[folder / batch.name] = batch.read_bytes()
    write_new({**files, target: script.path.read_bytes()})
    return target
