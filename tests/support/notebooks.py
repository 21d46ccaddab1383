"""Makes small notebooks, reads stored ones, and runs them under nbval."""

import re

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from hvdbook.content import catalog
from tests.support.jobs import CHOSEN, ROOT, hvdbook

ALL_NOTEBOOKS = catalog.notebooks()
NOTEBOOKS = {name: n for name, n in ALL_NOTEBOOKS.items() if n.framework in CHOSEN}
HOROVOD = {"mxnet": "mxnet", "pytorch": "torch", "tensorflow": "tensorflow"}


def make(path, framework, *sources):
    """A notebook that starts Horovod, and then has these cells."""
    start = f"import horovod.{HOROVOD[framework]} as hvd\nhvd.init()"
    path.parent.mkdir(parents=True, exist_ok=True)
    # nbval compares only the cells that have been run.
    cells = [new_code_cell(text, execution_count=1) for text in (start, *sources)]
    nbformat.write(new_notebook(cells=cells), path)
    return path


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def printed(path):
    return "".join(out.get("text", "") for cell in code_cells(path) for out in cell.outputs)


def tagged(path, tag):
    cells = nbformat.read(path, as_version=4).cells
    return [cell for cell in cells if tag in cell.metadata.get("tags", [])]


def with_solutions(notebook, folder):
    """A copy in which each exercise's solution is run, and must then pass the exercise's check."""
    copy = nbformat.read(notebook.path, as_version=4)
    originals, copy.cells = copy.cells, []

    def add(source):
        copy.cells.append(new_code_cell(source, execution_count=1))

    for cell in originals:
        copy.cells.append(cell)
        tags = cell.metadata.get("tags", [])
        if "check" in tags:
            check = cell.source
        if "solution" in tags:
            (solution,) = re.findall(r"(?s)```python\n(.*?)```", cell.source)
            add(solution)
            add(f"%%capture checked\n{check}")
            add(r"assert checked.stdout.endswith('Correct.\n'), checked.stdout")
    if not notebook.starts_ranks:  # pytest would kill one rank's kernel while the other needs it
        add("hvd.allgather_object(0, name='the end')\nhvd.shutdown()")
    path = folder / "notebooks" / notebook.path.name
    path.parent.mkdir()
    (folder / "data").symlink_to(ROOT / "data")
    (folder / "hvdbook").symlink_to(ROOT / "hvdbook")
    nbformat.write(copy, path)
    return path


def nbval(path, framework, ranks=2, env=None, **options):
    """Without -x, a rank whose cell has failed would go on, and leave the other waiting."""
    launcher = ["horovodrun", "-np", ranks, "--gloo"] if ranks else []
    pytest = ["python", "-m", "pytest", "-x", "--color=no", "-p", "no:cacheprovider"]
    plugins = ["--nbval", "--nbval-current-env", "-p", "tests.support.nbval_without_ports"]
    command = [*launcher, *pytest, *plugins, path]
    # A slow first import of Matplotlib prints a notice, which is no output of the notebook's.
    hvdbook("exec", framework, "--", "python", "-c", "import matplotlib.font_manager").ok()
    env = {"CUDA_VISIBLE_DEVICES": "", **(env or {})}
    return hvdbook("exec", framework, "--", *command, env=env, **options)
