"""The output folder, faulty checkpoints and the progress report, through main() on one rank."""

import json
import os
import pickle
import sys

import pytest

from tests.examples.imported.conftest import FRAMEWORK
from tests.support import format1


@pytest.fixture
def main(example, call, tmp_path, monkeypatch):
    """One step an epoch."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--no-cuda", "--output-dir", tmp_path, "--batch-size", 3001, "--epochs", 1]
    return lambda *more: call(example.main, *flags, *more)


def test_resume_without_a_checkpoint_starts_afresh_and_says_so(main, tmp_path, capsys):
    main("--resume")
    assert "No checkpoint, so starting afresh" in capsys.readouterr().out
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["epoch"] == 1


def test_a_newer_format_is_refused(main, tmp_path):
    format1.write(FRAMEWORK, tmp_path, version=3)
    with pytest.raises(SystemExit, match="its format is 3, and this script reads 1 and 2"):
        main("--resume")


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_cut_off_checkpoint_is_named_and_kept(example, main, tmp_path, share):
    format1.write(FRAMEWORK, tmp_path)
    path = tmp_path / example.CHECKPOINT
    os.truncate(path, size := int(share * path.stat().st_size))
    with pytest.raises(SystemExit, match=f"Cannot use {path}"):
        main("--resume")
    assert path.stat().st_size == size


def test_loading_runs_no_code(example, main, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / example.CHECKPOINT).write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(SystemExit, match="Cannot use"):
        main("--resume")
    assert not (tmp_path / "ran").exists()


def test_an_output_folder_that_cannot_be_made_is_named(main, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"Cannot use .*/file/run/.*--output-dir"):
        main("--output-dir", tmp_path / "file/run")


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(example, capsys, monkeypatch):
    monkeypatch.delenv("TTY_INTERACTIVE", raising=False)
    example.log_step(0, 10, 40, 0.5)
    assert capsys.readouterr().out == "epoch 1  step 10/40  loss 0.5000\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    example.log_step(0, 10, 40, 0.5)
    assert capsys.readouterr().out == "epoch 1  step 10/40  loss 0.5000  [#####               ]\r"


@pytest.mark.parametrize("loss", ["nan", "inf"])
def test_a_loss_that_is_not_finite_stops_an_epoch_midway(example, loss):
    with pytest.raises(SystemExit, match=f"The loss is {loss} on rank 0. Lower --lr"):
        example.log_step(0, 10, 40, float(loss))


@pytest.mark.parametrize("text", ['{"epoch": 1}\n', '{"val_loss": 1}'])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_metrics_without_a_checkpoint_are_refused_and_kept(main, tmp_path, flags, text):
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=r"metrics\.jsonl holds a run"):
        main(*flags)
    assert (tmp_path / "metrics.jsonl").read_text() == text
