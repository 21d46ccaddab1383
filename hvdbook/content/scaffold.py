"""Copies an example to the user's folder, with the support and the sample data that it needs."""

from __future__ import annotations

import os
from pathlib import Path

from hvdbook.content.catalog import ROOT, Notebook, Script, source_of
from hvdbook.errors import UserError
from hvdbook.files import write_new

EXAMPLES = ROOT / "examples"
PREDICTORS = {"pytorch": "pytorch", "tensorflow": "keras", "mxnet": "mxnet"}


def batch_script(script: Script, kind: str) -> Path:
    if not script.takes("--resume") or script.uses_torchrun:
        raise UserError(
            f"the batch scripts are for Horovod scripts that take --resume, and {script.path.name} "
            "is not one. Leave out --slurm."
        )
    return EXAMPLES / "slurm" / f"{kind}.sbatch"


def predictor(script: Script) -> Path | None:
    """The script that predicts from an MNIST or an ImageNet script's checkpoint."""
    if script.is_recipe or not script.path.stem.endswith(("_mnist", "_imagenet")):
        return None
    return EXAMPLES / "predict" / f"{PREDICTORS[script.framework]}_predict.py"


def support_modules(*programs: Path) -> set[Path]:
    """The files of hvd_utils that these programs import, directly or not."""
    found: set[Path] = set()
    unread = list(programs)
    while unread:
        for name in source_of(unread.pop()).imports:
            if name.partition(".")[0] == "hvd_utils":
                new = files_of_import(name) - found
                found |= new
                unread += new
    return found


def files_of_import(name: str) -> set[Path]:
    """The files that Python runs to import a dotted name, which may end in a function's."""
    parts = name.split(".")
    stems = [EXAMPLES.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
    candidates = [
        path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py")
    ]
    return set(filter(Path.is_file, candidates))


def files_of(script: Script) -> dict[Path, Path]:
    """What makes up a copy: each file's place in the copy, and its source."""
    programs = list(filter(None, [script.path, predictor(script)]))
    # A notebook finds the sample in ../data, as it does in the project.
    home = Path("notebooks" if isinstance(script, Notebook) else "")
    files = {home / path.name: path for path in programs}
    files |= {home / path.relative_to(EXAMPLES): path for path in support_modules(*programs)}
    for sample in script.samples.values():
        files |= {sample / path.name: path for path in (ROOT / sample).iterdir()}
    return files


def copy_skeleton(script: Script, folder: Path, slurm: str | None = None) -> Path:
    """Returns the copy's path. Several examples can share one folder, its support and its data."""
    files = {folder / place: source for place, source in files_of(script).items()}
    (target,) = [path for path, source in files.items() if source == script.path]
    if os.path.lexists(target):
        raise UserError(f"{target} exists, and will not be overwritten. Choose another folder.")
    predict = predictor(script)
    if predict and os.path.lexists(folder / predict.name):  # it may hold the user's model
        del files[folder / predict.name]
    if slurm:
        batch = batch_script(script, slurm)
        files[folder / batch.name] = batch
    write_new({path: source.read_bytes() for path, source in files.items()})
    return target
