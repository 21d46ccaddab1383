"""`hvdbook plot`: what it reads, what it decides to show, and the picture."""

import json
import math
from pathlib import Path

import pytest

from hvdbook.errors import UserError
from hvdbook.measure import curves, metrics, plotting
from tests.support.jobs import hvdbook, write

EPOCHS = [
    {"epoch": 1, "step": 10, "world_size": 2, "train_loss": 0.9, "val_loss": 0.8, "val_samples": 7},
    {"epoch": 2, "step": 20, "world_size": 2, "train_loss": 0.5, "val_loss": 0.6, "val_samples": 7},
]
EVALUATION = {"val_loss": 0.7, "val_samples": 7}
# Prints how many pixels below the legend have the colour of the first, second and third run.
COUNT_COLOURS = """
import sys, PIL.Image
picture = PIL.Image.open(sys.argv[1]).convert("RGB")
panels = picture.crop((0, 55, *picture.size))
counts = {colour: count for count, colour in panels.getcolors(2**24)}
print(*(counts.get(colour, 0) for colour in [(31, 119, 180), (255, 127, 14), (44, 160, 44)]))
"""


def as_text(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


@pytest.fixture
def chart(tmp_path):
    def of(*runs):
        files = [write(tmp_path / f"{n}/metrics.jsonl", as_text(run)) for n, run in enumerate(runs)]
        return curves.chart({file: metrics.read(file) for file in files})

    return of


def points(panel):
    return [(curve.run, curve.metric, curve.x, curve.y) for curve in panel]


def test_any_number_is_a_metric_and_related_ones_share_a_panel(chart):
    more = {"lr_by_group": [0.1, 0.2], "f1": {"cat": 1}, "note": "3", "best": True}
    panels = chart([EPOCHS[0], EPOCHS[1] | more], EPOCHS[:1]).panels
    assert list(panels) == ["loss", "lr_by_group", "f1.cat"]
    assert points(panels["loss"]) == [
        (0, "train_loss", [1, 2], [0.9, 0.5]),
        (0, "val_loss", [1, 2], [0.8, 0.6]),
        (1, "train_loss", [1], [0.9]),
        (1, "val_loss", [1], [0.8]),
    ]
    assert [(curve.x, curve.y) for curve in panels["lr_by_group"]] == [([2], [0.1]), ([2], [0.2])]


@pytest.mark.parametrize(
    ("runs", "axis"),
    [
        ([EPOCHS, [EVALUATION, EVALUATION]], "epoch"),
        ([[{"batch_size": 8}, *EPOCHS, {"test_loss": 1}]], "epoch"),
        ([EPOCHS + EPOCHS], "epoch"),
        ([EPOCHS, [{"step": 1, "a": 1}, {"step": 2, "a": 1}]], "step"),
        ([[{"epoch": 1, "step": step, "a": 1} for step in (1, 2)]], "step"),
        ([EPOCHS, [{"a": 1}, {"a": 2}]], "line"),
        ([[EVALUATION]], "line"),
    ],
)
def test_the_axis_suits_every_run(chart, runs, axis):
    assert chart(*runs).axis == axis


def test_an_evaluation_is_a_level_and_no_point_of_the_curve(chart):
    _, validation = chart([*EPOCHS, EVALUATION]).panels["loss"]
    assert (validation.y, validation.levels) == ([0.8, 0.6], [0.7])


def test_what_is_not_finite_and_a_step_back_leave_gaps(chart):
    values = [(1, 3), (2, math.nan), (3, None), (4, 10**400), (1, 2)]
    (curve,) = chart([{"epoch": epoch, "a": a} for epoch, a in values]).panels["a"]
    assert [str(y) for y in curve.y] == ["3.0", "nan", "nan", "nan", "nan", "2.0"]
    assert curve.not_finite == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_that_was_cut_off(tmp_path, encoding, capfd):
    path = tmp_path / "metrics.jsonl"
    path.write_text(as_text(EPOCHS) + '\n{"epoch": 3, "train_l', encoding, newline="\r\n")
    assert [line.values for line in metrics.read(path)] == EPOCHS
    assert "line 4" in capfd.readouterr().err


def test_the_legend_tells_runs_apart():
    files = ["a/x/metrics.jsonl", "b/x/metrics.jsonl", "b/x/old.jsonl"]
    assert curves.legend_names([Path(file) for file in files]) == ["a/x", "b/x", "x/old.jsonl"]


@pytest.mark.parametrize(
    ("run", "output", "message"),
    [
        ("nowhere", None, "there is no run nowhere"),
        ("runs", None, "these folders do: runs/empty, runs/good"),
        ("pictures", None, "pictures has no metrics.jsonl"),
        ("runs/empty", None, "is empty"),
        ("pictures/mine.png", None, "no metric to draw"),
        ("runs/good", Path("runs/good/metrics.jsonl"), "ends in .png"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, run, output, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "runs/good/metrics.jsonl", as_text(EPOCHS))
    write(tmp_path / "runs/empty/metrics.jsonl", "\n")
    write(tmp_path / "pictures/mine.png", "mine")
    with pytest.raises(UserError, match=message):
        plotting.plot([Path(run)], output, None)


def test_without_matplotlib_it_says_where_to_get_it(tmp_path):
    write(tmp_path / "metrics.jsonl", as_text(EPOCHS))
    hvdbook("plot", ".", cwd=tmp_path).fails_with("needs matplotlib", "hvdbook setup")


def test_it_draws_each_run_and_replaces_only_its_own_picture(any_framework, tmp_path):
    odd = {"epoch": 1, "_cost $\\frac$ 損失\0": [1, math.nan], "lost": math.nan}
    write(tmp_path / "first/metrics.jsonl", as_text([*EPOCHS, EVALUATION]))
    write(tmp_path / "_$a^$/metrics.jsonl", as_text([odd]))
    picture = write(tmp_path / "curves.png", "mine")
    hvdbook("plot", "first", cwd=tmp_path).fails_with("curves.png exists", "--output")
    assert picture.read_text() == "mine"

    hvdbook("plot", "first", "--output", "curves.png", cwd=tmp_path).ok()
    hvdbook("plot", "first", "_$a^$", "first/metrics.jsonl", cwd=tmp_path).ok()
    counts = hvdbook("exec", any_framework, "--", "python", "-c", COUNT_COLOURS, picture).ok()
    first, second, third = map(int, counts.output.split())
    assert first > second > third == 0, "two lines, one point, and no run twice"
