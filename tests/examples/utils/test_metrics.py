import json
import sys

import numpy as np
import pytest

from hvd_utils import metrics


def test_sums_are_divided_by_the_count_that_is_named():
    sums = metrics.Sums()
    sums.add(error=np.float32(3), rows=2)
    sums.add(error=-1.0, rare=5, rows=np.int64(8))
    assert sums.divided_by("rows") == {"error": 0.2, "rare": 0.5, "rows": 10}
    with pytest.raises(SystemExit, match="nothing to average, because columns is 0"):
        sums.divided_by("columns")


def test_any_value_becomes_valid_json():
    values = {"recall": np.array([0.5, np.nan]), "name": "a", "count": np.int32(2)}
    line = json.dumps(metrics.plain(values, missing=True), allow_nan=False)
    assert json.loads(line) == {"recall": [0.5, None], "name": "a", "count": 2}


@pytest.mark.parametrize("loss", ["nan", "inf"])
def test_only_a_loss_must_be_finite(loss):
    metrics.check_losses({"precision": float(loss), "train_loss": 1.0})
    with pytest.raises(SystemExit, match=f"The loss is {loss} on rank 0. Lower --lr"):
        metrics.check_losses({"box_loss": float(loss)})


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(capsys, monkeypatch):
    monkeypatch.delenv("TTY_INTERACTIVE", raising=False)
    metrics.show_progress(1, 10, 40, {"error": 0.5})
    assert capsys.readouterr().out == "epoch 1  step 10/40  error 0.5\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    metrics.show_progress(1, 10, 40, {"error": 0.5})
    assert capsys.readouterr().out == "epoch 1  step 10/40  error 0.5  [#####               ]\r"
