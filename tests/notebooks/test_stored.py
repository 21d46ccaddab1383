"""The pairs are in step, and their outputs show what the prose says: a refresh blesses nothing."""

import re
import shutil
import sys

import jupytext
import pytest

from hvdbook.content import catalog
from hvdbook.lab import jupyterlab
from tests.support.jobs import ROOT, copy_project, hvdbook
from tests.support.notebooks import ALL_NOTEBOOKS, code_cells, make, printed, tagged

TUTORIALS = [f"{api}_tutorial" for api in ("gluon", "module", "pytorch", "keras")]


def inputs(path):
    notebook = jupytext.read(path)
    cells = [(cell.cell_type, cell.source, cell.metadata.get("tags")) for cell in notebook.cells]
    return notebook.metadata.get("kernelspec"), cells


def in_step(path):
    return inputs(path) == inputs(path.with_suffix(".py"))


def shown(name):
    return printed(ALL_NOTEBOOKS[name].path)


def test_every_file_has_its_pair():
    for suffix in ("py", "ipynb"):
        assert {path.stem for path in ROOT.glob(f"notebooks/*.{suffix}")} == ALL_NOTEBOOKS.keys()


@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_the_pair_is_in_step_and_was_run_whole(name):
    notebook = ALL_NOTEBOOKS[name]
    assert in_step(notebook.path), "run: make notebooks"
    suffix = catalog.SINGLE_KERNEL_SUFFIX if notebook.starts_ranks else ""
    assert inputs(notebook.path)[0]["name"] == jupyterlab.kernel_name(notebook.framework) + suffix
    cells = code_cells(notebook.path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    has_a_plot = any("image/png" in output.get("data", {}) for output in outputs)
    assert has_a_plot == ("matplotlib" in notebook.path.read_text())
    assert not [out for out in outputs if out.output_type == "error" or out.get("name") == "stderr"]
    assert not re.search(r"(?<!\S)~?/\w+/", shown(name)), "a path of the machine that ran it"
    assert "NBVAL" not in notebook.path.read_text().upper(), "every cell is compared"


@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_it_has_exercises_whose_blank_answers_fail(name):
    path = ALL_NOTEBOOKS[name].path
    tags = [tags[0] for _, _, tags in inputs(path)[1] if tags]
    assert tags in (["answer", "check", "solution"] * count for count in (2, 3))
    for check in tagged(path, "check"):
        said = "".join(output.get("text", "") for output in check.outputs)
        assert "Not yet." in said and "Correct." not in said
    for solution in tagged(path, "solution"):
        assert solution.source.startswith("<details>") and solution.source.endswith("</details>")


def test_one_command_brings_a_pair_into_step(any_framework, tmp_path):
    root = copy_project(tmp_path)
    shutil.copytree(ROOT / "scripts", root / "scripts")
    path = make(root / "notebooks/new.ipynb", any_framework, "print('old')")
    notebook = jupytext.read(path)
    notebook.metadata["jupytext"] = {"formats": "ipynb,py:percent"}
    jupytext.write(notebook, path)
    notebook.cells[1].source = "print(hvd.size() * 21)"
    jupytext.write(notebook, path.with_suffix(".py"), fmt="py:percent")
    assert not in_step(path)
    hvdbook("new", root=root, command=[sys.executable, "scripts/refresh_notebooks.py"]).ok()
    assert in_step(path) and printed(path) == "42\n"


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_has_the_common_outline_and_equals_one_process(name):
    outlines = [
        re.findall(r"(?m)^# ## .*", (ROOT / f"notebooks/{each}.py").read_text())
        for each in (name, "pytorch_tutorial")
    ]
    assert outlines[0] == outlines[1] and len(outlines[0]) > 5
    assert re.search(r"the ranks are equal: +True\nand equal to the reference: True", shown(name))
    before, after = re.findall(r"on each rank, \w+: (\S+) (\S+)", shown(name))
    assert before[0] != before[1] and after == (before[0], before[0])
    assert min(map(float, re.findall(r"epoch 3 .* accuracy (.*)%", shown(name)))) > 93


def test_keras_shows_a_step_without_averaging_and_with_it():
    assert re.findall(r"each rank's w: (.*)", shown("keras_tutorial")) == [
        "[0.1, 0.3]",
        "[0.2, 0.2]",
    ]


def test_averaged_gradients_are_the_larger_batchs():
    assert "their mean: -4.0\none process, on all of [1.0, 3.0, 5.0, 7.0]: -4.0" in shown(
        "collectives"
    )


def test_the_warm_up_experiment_bears_out_its_conclusions():
    rows = re.findall(r"(?m)^(\d+) workers, (\w+) +(.*)", shown("learning_rate").replace("%", ""))
    got = {(int(k), s): list(map(int, row.replace("failed", "0").split())) for k, s, row in rows}
    assert min(got[16, "scaled"]) > max(got[16, "unscaled"]) > max(got[32, "unscaled"])
    assert min(got[32, "warmed_up"]) > max(got[32, "unscaled"]) > max(got[64, "unscaled"]) > 0
    assert got[32, "scaled"] == got[64, "warmed_up"] == [0, 0, 0]


@pytest.mark.parametrize(
    "pattern",
    [
        r"no broadcast +gap (0\.[1-9]\d+) -> \1 .*\nbroadcast +gap 0.000 -> 0.000",
        r"unsharded .* 2976 different .*True\nsharded .* 5952 different .*False",
        r"one process (\S+)\n +padded +\d+ of 1002 = (?!\1).*\n +unpadded \d+ of 1001 = \1",
        r"one process +(\S+)\nmean of means +(?!\1)\S+\nsums first .* = \1",
        r"weights_only .*False\nweights_then_optimizer .* -> 0 .*True\nobject_then.* -> 0 .*True",
    ],
)
def test_a_silent_mistake_does_harm_and_its_fix_works(pattern):
    assert re.search(pattern, shown("silent_mistakes"))


def test_the_live_ranks_meet_and_leave_nothing():
    assert "16 more: [1.991, 1.991]" in shown("live_ranks")
    assert "{'127.0.0.1'}\nexit status: 0\nstill running: []\n" in shown("live_ranks")


def test_the_obvious_allreduce_is_right_and_its_traffic_grows_with_the_ranks():
    assert "equal to Horovod's allreduce: True" in shown("ring_allreduce")
    assert "8 ranks: each sends 7 times the tensor" in shown("ring_allreduce")


def test_the_hang_is_found_at_its_line_and_its_fix_works():
    hang = r"rank 0 waits at: .*hvd.allreduce.*\nrank 1 has finished\nfinished: False\n"
    assert re.search(hang + "finished: True", shown("debug_a_hang"))


def test_the_scripts_to_repair_have_the_mistakes_that_the_text_names():
    findings = re.findall(r"(?m)^(?:ERROR|WARNING) (\S+)", shown("repair_with_check"))
    assert findings == ["no-broadcast", "same-data", "shared-file", "learning-rate-differs"]
    assert shown("repair_with_check").count("0 error(s), 0 warning(s).") == 1
