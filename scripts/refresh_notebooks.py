"""Brings notebook pairs into step, and stores the outputs of a run on two ranks.

    make notebooks                       # all
    make notebooks NOTEBOOKS=collectives

Of a pair's two files, the one that was saved last counts. A notebook whose run fails keeps its
edits, and gets no new outputs.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "notebooks"


def call(module: str, *words: str | Path) -> None:
    command = [sys.executable, "-m", module, *words]
    variables = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "60", **os.environ}
    if status := subprocess.run(command, cwd=ROOT, env=variables).returncode:
        sys.exit(status)


def refresh(name: str) -> None:
    source, stored = FOLDER / f"{name}.py", FOLDER / f"{name}.ipynb"
    call("jupytext", "--sync", source)
    with tempfile.TemporaryDirectory() as folder:
        call("hvdbook", "run", stored, "-np", "2", "--no-cuda", "--output-dir", folder)
        notebook = nbformat.read(Path(folder, stored.name), as_version=4)
    # Nothing that depends on the machine or the moment, so that a diff shows what has changed.
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    for number, cell in enumerate(notebook.cells, 1):
        cell.id = f"cell-{number}"
    nbformat.write(notebook, stored)
    source.touch()  # JupyterLab takes a newer .ipynb for a pair that is out of step


def main() -> None:
    known = sorted(path.stem for path in FOLDER.glob("*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No notebook is named {', '.join(unknown)}. There are: {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        refresh(name)


if __name__ == "__main__":
    main()
