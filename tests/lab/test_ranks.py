"""`hvdbook lab -np 2` in Chromium: a student runs cells, stalls, interrupts and restarts."""

import contextlib
import re
import shutil

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from hvdbook.lab.jupyterlab import KERNEL, kernel_name
from tests.support.browser import browser_page, needs_chromium
from tests.support.jobs import ROOT, alive, copy_project, family, wait_until
from tests.support.lab import lab
from tests.support.notebooks import HOROVOD

pytestmark = needs_chromium

OFFLINE = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]


class Student:
    def __init__(self, page, server, framework):
        self.page, self.server, self.framework = page, server, framework

    def start(self, code):
        """Types the code into the last cell and runs it. Returns the cell."""
        cells = self.page.locator(".jp-CodeCell")
        cell = cells.nth(cells.count() - 1)
        cell.get_by_role("textbox").fill(code)
        self.page.keyboard.press("Shift+Enter")
        return cell

    def run(self, code):
        return output_of(self.start(code))

    def start_horovod(self):
        # JupyterLab ignores a cell that is run before the notebook has its kernel.
        status = self.page.locator("#jp-main-statusbar")
        expect(status).to_contain_text(f"Horovod ({self.framework}) | Idle", timeout=90_000)
        code = f"import horovod.{HOROVOD[self.framework]} as hvd, os, time\nhvd.init()\n"
        output = self.run(code + "print('sum', sum(hvd.allgather_object(hvd.rank() + 1)))")
        for rank in (0, 1):
            expect(output).to_contain_text(re.compile(rf"\[{rank}\] sum 3\n"))

    def press(self, command):
        self.page.locator(f".jp-NotebookPanel [data-command='notebook:{command}']").first.click()

    def ranks(self):
        ranks = []
        for member in family(self.server):
            with contextlib.suppress(psutil.Error):
                if member.cmdline()[1:2] == [str(KERNEL)] and "HOROVOD_RANK" in member.environ():
                    ranks.append(member)
        return ranks


def output_of(cell):
    """Waits until the cell has finished, and returns its output area.

    JupyterLab draws the text some frames later, so read it with `expect`, which waits.
    """
    expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"), timeout=90_000)
    return cell.locator(".jp-OutputArea")


@pytest.fixture
def student(any_framework, tmp_path):
    folder = tmp_path / "my notebooks"
    folder.mkdir()
    kernel = {"name": kernel_name(any_framework), "display_name": "Horovod"}
    cells = [nbformat.v4.new_code_cell()]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, folder / "a.ipynb")
    flags = ["-np", 2, "--notebook-dir", folder, *OFFLINE]
    with (
        lab(any_framework, ROOT, tmp_path, *flags) as (server, _, port),
        browser_page(port, viewport={"width": 1280, "height": 3000}) as page,
    ):
        page.goto("/lab/tree/a.ipynb?token=secret")
        student = Student(page, server, any_framework)
        student.start_horovod()
        yield student
        processes = family(server)
    wait_until(lambda: not alive(processes), timeout=30)


def test_cells_run_on_both_ranks_and_survive_an_error_and_an_interrupt(student):
    output = student.run("mine = 10 + hvd.rank()\nmine")
    expect(output).to_have_text(re.compile(r"^(\[0\] 10\n\[1\] 11|\[1\] 11\n\[0\] 10)\n$"))

    output = student.run("1 / (1 - hvd.rank())")
    for text in ("[0] 1.0", "[1] error:", "ZeroDivisionError"):
        expect(output).to_contain_text(text)

    expect(student.run("input()")).to_contain_text("input() does not work on several ranks")

    cell = student.start("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()")
    expect(output_of(cell)).to_contain_text(re.compile(r"the same output as on rank \d"))
    expect(cell.locator(".jp-OutputArea img")).to_have_count(1)

    cell = student.start("print('asleep', flush=True)\ntime.sleep(3600)")
    for rank in (0, 1):
        expect(cell).to_contain_text(f"[{rank}] asleep")
    student.press("interrupt-kernel")
    expect(output_of(cell)).to_contain_text("KeyboardInterrupt")
    expect(student.run("hvd.allgather_object(mine)")).to_contain_text("[1] [10, 11]")

    output = student.run("if hvd.rank() == 0:\n    prnt(mine)\nhvd.allgather_object(mine)")
    for text in ("NameError", "This rank stopped at a collective"):
        expect(output).to_contain_text(text)
    expect(student.run("hvd.allgather_object(mine)")).to_contain_text("[0] [10, 11]")

    output = student.run("for line in range(60_000):\n    print(line)")
    expect(output).to_contain_text("[1] 59999", timeout=60_000)
    assert len(re.findall(r"\[[01]\] \d+\n", output.text_content())) == 120_000

    sockets = [socket for member in family(student.server) for socket in member.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.full
def test_a_deaf_or_dead_rank_and_a_restart_each_end_in_new_ranks(student):
    def assert_replaced(old_ranks):
        assert len(old_ranks) == 2
        student.start_horovod()
        assert not alive(old_ranks) and len(student.ranks()) == 2

    ranks = student.ranks()
    deaf = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    cell = student.start(deaf + "print('deaf', flush=True)\ntime.sleep(3600 * hvd.rank())")
    expect(cell).to_contain_text("[1] deaf")
    student.press("interrupt-kernel")
    expect(cell).to_contain_text("Still waiting for rank 1. A second interrupt")
    student.press("interrupt-kernel")
    expect(output_of(cell)).to_contain_text("Two interrupts did not stop rank 1.")
    assert_replaced(ranks)

    ranks = student.ranks()
    output = student.run("os._exit(1) if hvd.rank() == 1 else time.sleep(3600)")
    expect(output).to_contain_text("The process of rank 1 has ended")
    assert_replaced(ranks)

    ranks = student.ranks()
    cell = student.start("hvd.allgather_object(1) if hvd.rank() else time.sleep(3600)")
    expect(cell).to_contain_text("Stall: rank 0 is missing")
    student.press("restart-kernel")
    student.page.get_by_role("button", name="Confirm Kernel Restart").click()
    wait_until(lambda: not alive(ranks), timeout=30)
    assert_replaced(ranks)


def test_a_notebook_of_a_missing_framework_names_the_command_and_stays_as_it_is(pytorch, tmp_path):
    root = copy_project(tmp_path / "clone")
    shutil.copytree(ROOT / "docs", root / "docs")
    pins = root / "hvdbook/envs/pins/tensorflow.in"
    pins.write_text(pins.read_text() + "# With other pins, it is not set up.\n")
    notebook = root / "notebooks/keras_tutorial.ipynb"
    before = nbformat.read(notebook, as_version=4)
    with (
        lab("pytorch", root, tmp_path, "-np", 2, *OFFLINE) as (_, ask, port),
        browser_page(port) as page,
    ):
        page.goto("/lab/tree/notebooks/keras_tutorial.ipynb?token=secret")
        command = "python3 -m hvdbook lab tensorflow -np 2 --no-cuda"
        expect(page.locator(".jp-Dialog")).to_contain_text(command, timeout=60_000)
        page.locator(".jp-Dialog").get_by_role("button", name="Ok").click()
        page.locator(".jp-Dialog").get_by_role("button", name="No Kernel").click()
        with page.expect_response(
            lambda response: response.request.method == "PUT" and "contents" in response.url
        ):
            page.locator("[data-command='docmanager:save']").first.click()
        assert not ask("/api/kernels")

        page.locator("a[href*='concepts/lessons.md']").first.click()
        expect(page.locator(".jp-MarkdownViewer")).to_contain_text("hvd.init()")
    after = nbformat.read(notebook, as_version=4)
    assert after.metadata.kernelspec == before.metadata.kernelspec
    assert [cell.get("outputs") for cell in after.cells] == [
        cell.get("outputs") for cell in before.cells
    ]
