"""Every notebook gives its stored outputs on both ranks, and its solutions pass their checks.

Nothing is sanitised. The stored outputs include the "Not yet." of each unanswered exercise.
"""

import re

import nbformat
import pytest
from nbformat.v4 import new_output

from tests.support.notebooks import NOTEBOOKS, code_cells, make, nbval, printed, with_solutions

# The libraries' oldest code paths round differently, as another processor would.
OLD_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "DNNL_MAX_CPU_ISA": "SSE41",
    "OPENBLAS_CORETYPE": "Nehalem",
}
PROCESSORS = [
    pytest.param({}, id="this"),
    pytest.param(OLD_PROCESSOR, id="old", marks=pytest.mark.full),
]
ONE_FOR_EACH_FRAMEWORK = ["gluon_tutorial", "keras_tutorial", "pytorch_tutorial"]
LEFT_OUT_OF_CI = ["learning_rate", "module_tutorial", "repair_with_check"]
TIERS = dict.fromkeys(ONE_FOR_EACH_FRAMEWORK, pytest.mark.core)
TIERS |= dict.fromkeys(LEFT_OUT_OF_CI, pytest.mark.full)
EVERY_NOTEBOOK = [pytest.param(name, marks=TIERS.get(name, [])) for name in NOTEBOOKS]


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("notebook", EVERY_NOTEBOOK, indirect=True)
def test_the_stored_outputs_come_again_and_the_solutions_pass(notebook, processor, tmp_path):
    assert re.search(r"running on 2 rank\(s\)|step\(s\) on 2 ranks", printed(notebook.path))
    ranks = None if notebook.starts_ranks else 2
    path = with_solutions(notebook, tmp_path)
    run = nbval(path, notebook.framework, ranks, env=processor).ok()
    reports = [run.lines(0), run.lines(1)] if ranks else [run.output.splitlines()]
    for lines in reports:
        assert f"= {len(code_cells(path))} passed" in lines[-1], run.output


@pytest.mark.parametrize(
    ("rank", "fault", "message"),
    [(0, "1 / 0", "ZeroDivisionError"), (1, "print('drifted')", "drifted")],
)
def test_a_fault_on_one_rank_ends_both(any_framework, tmp_path, rank, fault, message):
    # The other rank would wait for ever, so only a prompt end stays within the timeout.
    cell = f"if hvd.rank() == {rank}:\n    {fault}"
    path = make(tmp_path / "a.ipynb", any_framework, cell, "import time\ntime.sleep(3600)")
    run = nbval(path, any_framework, timeout=120)
    assert run.status == 1 and message in "\n".join(run.lines(rank)), run.output


def test_one_rank_does_not_pass_for_two(any_framework, tmp_path):
    stored = nbformat.read(
        path := make(tmp_path / "a.ipynb", any_framework, "print(hvd.size())"), 4
    )
    stored.cells[1].update(outputs=[new_output("stream", text="2\n")], execution_count=2)
    nbformat.write(stored, path)
    run = nbval(path, any_framework, ranks=1)
    assert run.status == 1 and "1 failed, 1 passed" in run.output, run.output
