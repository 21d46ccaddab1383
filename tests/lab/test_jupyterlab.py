"""`hvdbook lab`: the real JupyterLab, on loopback, and the notebooks in its kernels."""

import psutil
import pytest

from hvdbook.lab.in_env.transcript import label
from hvdbook.lab.jupyterlab import variables
from tests.support.jobs import ROOT, alive, copy_project, family, hvdbook, wait_until
from tests.support.lab import lab
from tests.support.notebooks import NOTEBOOKS, make, printed


def execute(path, *flags, env=None):
    """Cell by cell, in the kernel that JupyterLab has under the notebook's name for it."""
    command = ["jupyter", "execute", "--inplace", *flags, path]
    hvdbook("exec", "jupyter", "--", *command, env=env).ok()
    return printed(path)


def test_it_opens_a_tutorial_in_its_kernel_and_leaves_nothing(any_framework, tmp_path):
    kernel = f"hvdbook-{any_framework}"
    with lab(any_framework, copy_project(tmp_path / "clone"), tmp_path) as (process, ask, _):
        path = ask("/").partition("/lab/tree/")[2].rstrip("?")
        assert ask(f"/api/contents/{path}")["content"]["metadata"]["kernelspec"]["name"] == kernel
        assert path.endswith(
            "collectives.ipynb" if any_framework == "pytorch" else "_tutorial.ipynb"
        )
        specs = ask("/api/kernelspecs")
        assert specs["default"] == kernel and "python3" not in specs["kernelspecs"]
        ask("/api/kernels", {"name": kernel})
        (child,) = [member for member in family(process) if member.name().startswith("python")]
        # The kernel starts with an exec, during which its environment reads as empty.
        wait_until(lambda: child.num_threads() > 1, timeout=30)
        assert child.environ()["CUDA_VISIBLE_DEVICES"] == ""
        assert f"/{any_framework}-" in child.cmdline()[0]
        sockets = psutil.Process(process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} <= {"127.0.0.1", "::1"}
    wait_until(lambda: not alive([child]), timeout=30)

    cell = "import psutil\nhvd.shutdown()\nhvd.init()\nme = psutil.Process()\n"
    cell += "print(hvd.size(), me.children(), {s.laddr.ip for s in me.net_connections()})"
    path = make(tmp_path / "alone.ipynb", any_framework, cell)
    assert execute(path, f"--kernel_name={kernel}").endswith("1 [] {'127.0.0.1'}\n")


def test_it_serves_a_folder_of_yours(any_framework, tmp_path):
    hvdbook("new", "collectives", mine := tmp_path / "my copy").ok()
    with lab(any_framework, ROOT, tmp_path, "--notebook-dir", mine) as (_, ask, _):
        assert [f["name"] for f in ask("/api/contents/notebooks")["content"]] == [
            "collectives.ipynb"
        ]


@pytest.mark.full
@pytest.mark.parametrize("notebook", NOTEBOOKS, indirect=True)
def test_every_notebook_runs_there_on_two_ranks_as_it_does_under_run(notebook, tmp_path):
    root = copy_project(tmp_path / "clone")
    with lab(notebook.framework, root, tmp_path):
        text = execute(root / "notebooks" / notebook.path.name, env=variables(2))
    if notebook.starts_ranks:
        assert text == printed(notebook.path)
    for rank in () if notebook.starts_ranks else (0, 1):
        for line in printed(notebook.path).splitlines():
            assert f"{label(rank)}{line}\n" in text
