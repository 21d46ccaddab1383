"""The output folder and faulty checkpoints, through main() on one rank."""

import json
import os
import pickle

import pytest

from tests.examples.imported.conftest import CHECKPOINT, FRAMEWORK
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
    format1.write(FRAMEWORK, tmp_path, version=4)
    with pytest.raises(SystemExit, match="its format is 4, and this script reads 1 to 3"):
        main("--resume")


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_cut_off_checkpoint_is_named_and_kept(main, tmp_path, share):
    format1.write(FRAMEWORK, tmp_path)
    path = tmp_path / CHECKPOINT
    os.truncate(path, size := int(share * path.stat().st_size))
    with pytest.raises(SystemExit, match=f"Cannot use {path}"):
        main("--resume")
    assert path.stat().st_size == size


def test_loading_runs_no_code(main, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / CHECKPOINT).write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(SystemExit, match="Cannot use"):
        main("--resume")
    assert not (tmp_path / "ran").exists()


def test_an_output_folder_that_cannot_be_made_is_named(main, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"Cannot use .*/file/run.*--output-dir"):
        main("--output-dir", tmp_path / "file/run")


@pytest.mark.parametrize("text", ['{"epoch": 1}\n', '{"val_loss": 1}'])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_metrics_without_a_checkpoint_are_refused_and_kept(main, tmp_path, flags, text):
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=r"metrics\.jsonl holds a run"):
        main(*flags)
    assert (tmp_path / "metrics.jsonl").read_text() == text
