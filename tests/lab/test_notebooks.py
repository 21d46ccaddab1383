"""`hvdbook run` on a notebook: any number of ranks, failures, signals, and bad input."""

import contextlib
import re
import shlex
import signal

import psutil
import pytest

from tests.support.jobs import (
    alive,
    as_in_a_terminal,
    copy_project,
    family,
    finish,
    hvdbook,
    started,
    wait_until,
    write,
)
from tests.support.notebooks import NOTEBOOKS, code_cells, make, printed

IN_CI = {("collectives", 1), ("collectives", 3)}
CASES = [
    pytest.param(name, ranks, marks=() if (name, ranks) in IN_CI else pytest.mark.full)
    for name in NOTEBOOKS
    for ranks in (1, 3)
]
LIVE = [name for name in NOTEBOOKS if name == "live_ranks"]


@pytest.mark.parametrize(("notebook", "ranks"), CASES, indirect=["notebook"])
def test_any_number_of_ranks(notebook, ranks, tmp_path):
    name, before = notebook.path.stem, notebook.path.read_bytes()
    run = hvdbook("run", name, "-np", ranks, "--no-cuda", cwd=tmp_path).ok()
    (saved,) = tmp_path.glob(f"runs/{name}-*/{name}.ipynb")
    if name == "repair_with_check":  # a check has two ranks, whatever -np says
        assert printed(saved) == printed(notebook.path)
    else:
        assert run.output.count(f"running on {ranks} rank(s)") == 1
        assert f"running on {ranks} rank(s)" in printed(saved)
    if b"matplotlib" in before:
        assert (saved.parent / "picture-1.png").read_bytes().startswith(b"\x89PNG")
    assert notebook.path.read_bytes() == before
    if name.endswith("_tutorial"):
        assert re.search(r"are equal: +True\nand equal to the reference: True", printed(saved))
    if name == "silent_mistakes":
        padded = re.findall(r" padded +\d+ of (\d+)", printed(saved))
        assert padded == {1: ["1001", "11"], 3: ["1002", "12"]}[ranks]
    if name == "learning_rate":
        assert printed(saved).splitlines()[1:] == printed(notebook.path).splitlines()[1:]


def test_your_own_notebook(any_framework, controller, tmp_path):
    cell = "import os\nprint(hvd.allgather_object(hvd.rank()), os.listdir())\n"
    cell += "os.environ['CUDA_VISIBLE_DEVICES']"
    path = make(tmp_path / "my work; $1/é.ipynb", any_framework, cell)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    flags = ["--no-cuda", "--output-dir", tmp_path / "out", *["--mpi"] * (controller == "mpi")]
    run = hvdbook("run", path, *flags, env={"CUDA_VISIBLE_DEVICES": 0}).ok()
    assert run.lines(0)[:2] == ["[0, 1] ['é.ipynb']", "''"] and not run.lines(1)
    hvdbook("run", path, *flags).fails_with("é.ipynb exists")


@pytest.mark.parametrize(
    ("rank", "fault", "message"),
    [(1, "1 / 0", "Cell 3 failed on rank 1"), (0, "os._exit(0)", "The kernel of rank 0 died")],
)
def test_a_fault_ends_the_job_and_keeps_the_outputs(any_framework, tmp_path, rank, fault, message):
    first = "import os, time\nprint('so far', flush=True)\ntime.sleep(1)\nhvd.allgather_object(0)"
    second = f"time.sleep(1)\nif hvd.rank() == {rank}:\n    {fault}\ntime.sleep(3600)"
    path = make(tmp_path / "a.ipynb", any_framework, first, second)
    run = hvdbook("run", path, "--output-dir", tmp_path / "out", timeout=120)
    assert run.status == 1 and message in run.output and "asyncio" not in run.output, run.output
    assert "so far" in printed(tmp_path / "out/a.ipynb")


def test_ctrl_c_leaves_no_kernel(any_framework, tmp_path):
    cell = "open(f'busy-{hvd.rank()}', 'w').close()\nimport time\ntime.sleep(3600)"
    path = make(tmp_path / "a.ipynb", any_framework, cell)
    with started("run", path, cwd=tmp_path, preexec_fn=as_in_a_terminal) as process:
        wait_until(lambda: len(list(tmp_path.glob("busy-*"))) == 2)
        processes = family(process)
        process.send_signal(signal.SIGINT)
        finish(process, 60).fails_with("stopped by SIGINT")
    assert not alive(processes)


@pytest.mark.parametrize("notebook", LIVE, indirect=True)
@pytest.mark.full
def test_live_ranks_need_no_launcher_or_mpi_and_stay_on_loopback(notebook, tmp_path):
    seen, names, addresses = set(), set(), set()

    def watch():
        for member in family(process):
            with contextlib.suppress(psutil.Error):
                seen.add(member)
                names.add(member.name())
                listening = [s for s in member.net_connections() if s.status == "LISTEN"]
                addresses.update(socket.laddr.ip for socket in listening)
        return process.poll() is not None

    with started("run", notebook.path.stem, "-np", 3, cwd=tmp_path) as process:
        wait_until(watch, timeout=300)
        run = finish(process).ok()
    assert "horovodrun" not in run.output.splitlines()[0] and "rank 2 of 3" in run.output
    assert addresses == {"127.0.0.1"} and not names & {"mpirun", "orted"} and not alive(seen)


@pytest.mark.parametrize("notebook", LIVE, indirect=True)
def test_a_live_rank_that_fails_ends_the_one_that_waits_for_it(notebook, tmp_path):
    cells = [cell.source for cell in code_cells(notebook.path)]
    cells = [cells[0], *(text for text in cells if text.startswith(("RANK =", "class Ranks")))]
    check = """
try:
    ranks.call(lambda hvd, my: 1 / 0 if hvd.rank() else hvd.barrier())
except RuntimeError as error:
    print(error, ranks.job.poll() is not None)
"""
    program = write(tmp_path / "live.py", "\n".join([*cells, check]))
    run = hvdbook("exec", notebook.framework, "--", "python", program, timeout=120).ok()
    assert re.search(r"(?s)Rank 1 failed.*ZeroDivisionError.* True\n", run.output)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run collectives --epochs 1", "unrecognized arguments: --epochs"),
        ("run collectives --output-dir file/below", "file is no folder"),
        ("run collectives.ipynb", "For the example, say collectives"),
        ("run live_ranks -H localhost:2", "starts its own ranks"),
        ("run conflict.ipynb", "conflict.ipynb is no notebook"),
        ("run list.ipynb --framework mxnet", "list.ipynb is no notebook"),
        ("lab jax", "invalid choice"),
        ("lab pytorch -np 0", "-np"),
        ("lab pytorch -np 17", "at most 16"),
    ],
)
def test_bad_input_is_refused_before_any_set_up(words, message, tmp_path):
    for name, text in {"file": "", "conflict.ipynb": "<<<<<<< HEAD\n{", "list.ipynb": "[]"}.items():
        write(tmp_path / name, text)
    home = tmp_path / "home"
    hvdbook(*shlex.split(words), env={"HVDBOOK_HOME": home}, cwd=tmp_path).fails_with(message)
    assert not home.exists()


def test_a_stray_file_or_a_broken_notebook_stops_nothing_else(tmp_path):
    root = copy_project(tmp_path)
    for name in (".#collectives.ipynb", "gone.ipynb"):  # an editor's lock, and a dead link
        (root / "notebooks" / name).symlink_to("nowhere")
    write(root / "notebooks/Untitled.ipynb", '{"cells": []}')
    assert hvdbook("list", root=root).ok().output == hvdbook("list").output
    write(root / "notebooks/collectives.ipynb", "<<<<<<< HEAD")
    hvdbook("run", "collectives", root=root).fails_with("merge conflict")
