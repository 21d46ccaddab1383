"""The exercises' checks judge answers that students really give, and not only the solutions."""

import re

import pytest

from tests.support.lab import kernel
from tests.support.notebooks import ALL_NOTEBOOKS, code_cells, tagged

IN_PLACE = """
def best_weights(weights, loss):
    return hvd.broadcast_(weights, hvd.allgather(torch.tensor([loss])).argmin().item())
"""
RAISES = """
def train_an_epoch(batches, done):
    raise ValueError("my mistake")
"""
# By the number of the exercise. Each of them ends the hang.
WITHOUT_THE_MEAN = {
    0: "def train_an_epoch(batches, done):\n    done += batches[:3]",
    1: """
def train_until_good(losses, done):
    for loss in losses:
        done.append(0)
        if hvd.broadcast_object(loss) < 0.5:
            break
""",
    2: "def average_metrics(metrics, means):\n    means.update(metrics)",
}


@pytest.fixture
def opened(pytorch, tmp_path):
    """Runs a notebook as far as its exercises. Returns a function that checks an answer."""
    with kernel("pytorch", 2, tmp_path) as lab:

        def open_notebook(name):
            path = ALL_NOTEBOOKS[name].path
            for cell in code_cells(path):
                if not cell.metadata.get("tags"):
                    lab.ok(cell.source)
            checks = tagged(path, "check")
            return lambda exercise, answer: lab.ok(f"{answer}\n{checks[exercise].source}")

        yield open_notebook


def test_an_answer_may_work_in_place(opened):
    check = opened("collectives")
    for _ in range(2):
        assert check(1, IN_PLACE).count("Correct.") == 2


def test_an_error_is_shown_and_an_answer_must_average(opened):
    check = opened("debug_a_hang")
    assert re.search("(?s)Traceback.*ValueError: my mistake.*Not yet", check(0, RAISES))
    for exercise, answer in WITHOUT_THE_MEAN.items():
        text = check(exercise, answer)
        assert text.count("Not yet") == 2 and "has failed" not in text
