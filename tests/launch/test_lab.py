"""`hvdbook lab`: the real JupyterLab, on loopback, and the notebooks in its kernels."""

import contextlib
import json
import socket
import urllib.request

import psutil
import pytest

from hvdbook.envs import install
from hvdbook.envs.specs import SPECS
from tests.support.jobs import ROOT, alive, copy_project, family, hvdbook, started, wait_until
from tests.support.notebooks import NOTEBOOKS, make, printed

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def lab(framework, root, home, *flags):
    """Yields the server's process, and a function that asks it something."""
    install.ensure(SPECS["jupyter"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path, body=None):
        url, headers = f"http://127.0.0.1:{port}{path}", {"Authorization": "token secret"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        with OPENER.open(request, timeout=60) as reply:
            return json.load(reply) if path.startswith("/api") else reply.url

    def answers():
        assert process.poll() is None, (home / "log").read_text()
        with contextlib.suppress(OSError):
            return ask("/api/status")

    env = {f"JUPYTER_{name}_DIR": home for name in ("CONFIG", "DATA", "RUNTIME")}
    words = ["lab", framework, "--no-cuda", "--no-browser", "--port", port, *flags]
    env["JUPYTER_TOKEN"] = "secret"
    with (
        (home / "log").open("w") as log,
        started(*words, env=env, root=root, stdout=log) as process,
    ):
        wait_until(answers)
        yield process, ask


def execute(path, *flags):
    """Cell by cell, in the kernel that JupyterLab has under the notebook's name for it."""
    hvdbook("exec", "jupyter", "--", "jupyter", "execute", "--inplace", *flags, path).ok()
    return printed(path)


def test_it_opens_a_tutorial_in_its_kernel_and_leaves_nothing(any_framework, tmp_path):
    kernel = f"hvdbook-{any_framework}"
    with lab(any_framework, copy_project(tmp_path / "clone"), tmp_path) as (process, ask):
        path = ask("/").partition("/lab/tree/")[2].rstrip("?")
        assert ask(f"/api/contents/{path}")["content"]["metadata"]["kernelspec"]["name"] == kernel
        specs = ask("/api/kernelspecs")
        assert specs["default"] == kernel and "python3" not in specs["kernelspecs"]
        ask("/api/kernels", {"name": kernel})
        (child,) = [member for member in family(process) if member.name().startswith("python")]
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
    with lab(any_framework, ROOT, tmp_path, "--notebook-dir", mine) as (_, ask):
        assert [f["name"] for f in ask("/api/contents/notebooks")["content"]] == [
            "collectives.ipynb"
        ]


@pytest.mark.full
@pytest.mark.parametrize("notebook", NOTEBOOKS, indirect=True)
def test_every_notebook_runs_there_and_says_its_ranks(notebook, tmp_path):
    root = copy_project(tmp_path / "clone")
    with lab(notebook.framework, root, tmp_path):
        text = execute(root / "notebooks" / notebook.path.name)
    assert f"running on {2 if notebook.starts_ranks else 1} rank(s)" in text
