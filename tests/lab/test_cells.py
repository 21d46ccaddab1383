"""Shell commands, progress bars and floods of output, in a cell that runs on two ranks."""

import re

import pytest

from tests.support.jobs import CHOSEN, hvdbook
from tests.support.lab import kernel
from tests.support.notebooks import HOROVOD, make, printed

pytestmark = pytest.mark.more

FRAMEWORK = "pytorch" if "pytorch" in CHOSEN else CHOSEN[0]
COMMANDS = [
    "import time\ntime.sleep(hvd.rank() == 0)\n!sleep 0.5; mkdir made && echo said once\n"
    "assert _exit_code == 0\nopen(f'made/{hvd.rank()}', 'w').close()",
    "%%writefile -a notes\nwritten",
    "%%bash --out said\necho bash >> notes; echo hello",
    "for _ in range(2):\n    !echo loop >> notes",
    "if hvd.rank() == 1:\n    !echo alone >> notes\n!echo {hvd.rank()} > of-{hvd.rank()}",
    "stamp = !date +%N\nfirst, second = hvd.allgather_object((list(stamp), said))\n"
    "assert first == second and said == 'hello\\n'",
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with kernel(FRAMEWORK, 2, folder) as lab:
        lab.folder = folder
        lab.ok(f"import horovod.{HOROVOD[FRAMEWORK]} as hvd\nhvd.init()")
        yield lab


def assert_each_ran_once(folder, text):
    assert text.count("said once") == 1 and "File exists" not in text
    assert (folder / "notes").read_text().split() == ["written", "bash", "loop", "loop", "alone"]
    assert [(folder / f"of-{rank}").read_text() for rank in (0, 1)] == ["0\n", "1\n"]


def test_a_command_runs_once_and_all_ranks_get_its_result(lab):
    assert_each_ran_once(lab.folder, "".join(map(lab.ok, COMMANDS)))
    assert lab.ok("%pip --version").count("site-packages") == 1
    assert "rank=." in lab.ok("!echo rank=$$HOROVOD_RANK.")
    failure = lab.run("%%bash\nexit 3")
    assert "exit status 3" in failure.text and "failed on the rank that ran it" in failure.text


def test_it_also_runs_once_in_a_whole_notebook(tmp_path):
    path = make(tmp_path / "a.ipynb", FRAMEWORK, *COMMANDS)
    hvdbook("run", path, "--output-dir", tmp_path / "out").ok()
    assert_each_ran_once(tmp_path, printed(tmp_path / "out/a.ipynb"))


def test_an_interrupt_of_a_command_ends_the_cell(lab):
    result = lab.run("!echo started; sleep 300\n!sleep 301", interrupt_after="started", timeout=30)
    assert result.error == "KeyboardInterrupt"


def test_a_module_beside_the_notebook_is_found(lab):
    (lab.folder / "job.py").write_text("mine = True")
    lab.ok("from job import mine")


@pytest.mark.skipif(FRAMEWORK == "tensorflow", reason="its environment has no tqdm")
def test_tqdm_draws_one_bar_that_moves(lab):
    cell = "import time\nfrom tqdm.auto import tqdm\n"
    text = lab.ok(cell + "for _ in tqdm(range(20)):\n    time.sleep(0.05 + 0.03 * hvd.rank())")
    assert text.count("\n") == 1 and len(set(re.findall(r"\[(\d)\] ", text))) == 1, text
    counts = [int(count) for count in re.findall(r"(\d+)/20", text)]
    assert counts == sorted(counts) and counts[-1] == 20 and len(set(counts)) > 2


def test_no_line_of_a_flood_is_lost(lab):
    result = lab.run("for line in range(20_000):\n    print(line, flush=True)", timeout=200)
    for rank in (0, 1):
        assert re.findall(rf"\[{rank}\] (\d+)\n", result.text) == [str(n) for n in range(20_000)]
    assert result.messages < 100 * result.seconds  # Jupyter drops those over 1,000 a second


def test_a_flood_without_end_can_be_interrupted(lab):
    cell = "while True:\n    print('more', flush=True)"
    assert lab.run(cell, interrupt_after="more", delay=1).error == "KeyboardInterrupt"
