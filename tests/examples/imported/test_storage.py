"""Nothing in the output folder is lost, and nothing damaged is read, through main() on one rank."""

import contextlib
import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

from hvd_utils.folder import append_metrics, lock_folder
from hvd_utils.preemption import StopVote
from tests.examples.imported.conftest import CHECKPOINT
from tests.support import idx

STORED = Path(__file__).with_name("stored")
BLOCK = 4096


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    for name, array in idx.sample(101).items():
        (folder / name).write_bytes(idx.encode(array))
    return folder


@pytest.fixture
def train(example, call, digits, monkeypatch):
    """The model of the stored checkpoints, on to this epoch."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(example, "build_model", example.build_model)  # so that it is put back
    exec((STORED / example.__name__ / "model.txt").read_text(), vars(example))

    def run(folder, epochs):
        flags = ["--no-cuda", "--data-dir", digits, "--batch-size", 20, "--warmup-epochs", 0]
        call(example.main, *flags, "--output-dir", folder, "--resume", "--epochs", epochs)
        return lines_in(folder)

    return run


@pytest.fixture
def folder(example, tmp_path):
    """As a run left it after one epoch."""
    return shutil.copytree(STORED / example.__name__ / "format-2", tmp_path / "run")


def lines_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def room_for(size):
    """As on a full disk, a write past this size fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("version", ["format-1", "format-2", "format-3", "format-3-stopped"])
def test_a_stored_run_goes_on_as_it_did_when_it_was_stored(example, train, tmp_path, version):
    home = STORED / example.__name__
    first, second = train(shutil.copytree(home / version, tmp_path / "run"), epochs=2)
    assert [first] == lines_in(home / version)
    expected = json.loads((home / "epoch-2.json").read_text())
    expected["images_per_second"] = second["images_per_second"]
    assert {name: second[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_any_zeroed_block_is_noticed(train, folder):
    path = folder / CHECKPOINT
    whole = path.read_bytes()
    assert len(whole) > 2 * BLOCK
    refusals = 0
    for start in [*range(0, len(whole), BLOCK), len(whole) - 16, len(whole) - 4]:
        block = whole[start : start + BLOCK]
        if any(block):
            path.write_bytes(whole[:start] + bytes(len(block)) + whole[start + BLOCK :])
            with pytest.raises(SystemExit, match=f"Cannot use {path}: "):
                train(folder, epochs=2)
            refusals += 1
    assert refusals >= 5 and len(lines_in(folder)) == 1


@pytest.mark.parametrize("missing", [5, 200, 3000, 9000])
def test_a_failed_write_keeps_the_old_files_and_says_so(train, folder, missing, capsys):
    train(folder, epochs=2)
    before = contents(folder)
    with room_for(len(before[CHECKPOINT]) - missing), pytest.raises(SystemExit) as stop:
        train(folder, epochs=3)
    path = folder / CHECKPOINT
    assert str(stop.value) == f"Cannot write {path}: File too large. Any earlier one is kept."
    assert contents(folder) == before and "Traceback" not in capsys.readouterr().err


@pytest.mark.usefixtures("train")  # for the stored model
def test_a_run_does_not_continue_on_the_sample_by_accident(example, call, folder):
    before = contents(folder)
    with pytest.raises(SystemExit, match="Pass the --data-dir that it started with"):
        call(example.main, "--no-cuda", "--output-dir", folder, "--resume")
    assert contents(folder).items() >= before.items()


@pytest.mark.usefixtures("train")
def test_nor_does_one_that_was_stopped_in_its_first_epoch(
    example, call, digits, tmp_path, monkeypatch
):
    flags = ["--no-cuda", "--output-dir", tmp_path, "--resume"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(StopVote, "after_step", lambda _: True)
        call(example.main, *flags, "--data-dir", digits, "--batch-size", 20)
    with pytest.raises(SystemExit, match="Pass the --data-dir that it started with"):
        call(example.main, *flags)


def test_a_users_own_best_checkpoint_beside_an_old_run_is_kept(train, folder):
    best = folder / CHECKPOINT.replace("checkpoint", "checkpoint-best")
    best.write_text("mine")
    with pytest.raises(SystemExit, match=f"did not write the {best.name}"):
        train(folder, epochs=2)
    assert best.read_text() == "mine"


def test_a_model_that_has_diverged_is_not_saved(example, call, tmp_path, monkeypatch):
    """At this learning rate, ReLU hides the NaN from the loss in Gluon and in Keras."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with pytest.raises(SystemExit, match="Lower --lr"):
        call(example.main, "--no-cuda", "--output-dir", tmp_path, "--epochs", 1, "--lr", 1e30)
    assert contents(tmp_path) == {"metrics.jsonl": b""}


def test_a_line_that_does_not_fit_is_taken_back(folder):
    before = contents(folder)
    with room_for(len(before["metrics.jsonl"]) + 5), pytest.raises(SystemExit) as stop:
        append_metrics(folder, {"epoch": 2})
    assert "metrics.jsonl: File too large" in str(stop.value)
    assert contents(folder) == before


@pytest.mark.parametrize("tear", [lambda line: line[:40], lambda line: line + b'{"epo\0\0'])
def test_a_torn_line_does_not_survive_a_resume(train, folder, tear):
    first = lines_in(folder)
    path = folder / "metrics.jsonl"
    path.write_bytes(tear(path.read_bytes()))
    lines = train(folder, epochs=2)
    assert lines[:1] == first and [line["epoch"] for line in lines] == [1, 2]


def test_a_second_job_is_refused_until_the_first_is_killed(train, folder):
    """The first has a worker that outlives it."""
    forks = multiprocessing.get_context("fork")
    workers = forks.SimpleQueue()

    def hold():
        lock_folder(folder)
        if os.fork() == 0:
            workers.put(os.getpid())
        time.sleep(60)
        os._exit(0)

    first = forks.Process(target=hold)
    first.start()
    worker = workers.get()
    try:
        before = contents(folder)
        with pytest.raises(SystemExit, match=f"Another job is writing to {folder}"):
            train(folder, epochs=2)
        assert contents(folder) == before
        first.kill()
        os.waitpid(first.pid, 0)
        assert len(train(folder, epochs=2)) == 2
    finally:
        first.kill()
        os.kill(worker, signal.SIGKILL)
