import collections
import json

import pytest

from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import hvdbook, write


@pytest.mark.ci_only_with("pytorch_mnist")
def test_it_records_every_step_and_changes_nothing(script, exact_run, tmp_path, controller):
    path = tmp_path / "new $folder/time line.json"
    flags = ["--timeline-filename", path, *["--mpi"] * (controller == "mpi")]
    run = train_exactly(script.path, tmp_path, *flags).ok()
    assert_same_training(run.metrics, exact_run(script, 2, 1).metrics)
    assert f"Timeline: {path}" in run.output
    events = json.loads(path.read_text())
    rows = {e["pid"]: e["args"].get("name") for e in events if e.get("name") == "process_name"}
    steps = collections.Counter(rows[e["pid"]] for e in events if e.get("name") == "ALLREDUCE")
    negotiations = [steps.pop(row) for row in list(steps) if row.startswith("allreduce.gradients.")]
    steps.pop("horovod_allreduce.used", None)  # in Gluon, which gradients the ranks have
    with_a_vote = script.framework == "pytorch"  # which carries a small model's gradients
    assert negotiations == ([11] if with_a_vote else []), "one more makes the plan"
    assert list(steps.values()).count(10) == (0 if with_a_vote else 8), "eight gradients, ten steps"
    names = {event.get("name") for event in events}
    assert names >= {"NEGOTIATE_ALLREDUCE", "CYCLE_START", "SHARED_MEMORY_ALLREDUCE"}
    assert f"{controller.upper()}_ALLREDUCE" not in names


def test_without_shared_memory_it_shows_one_transfer_a_step_and_its_library(
    pytorch, tmp_path, controller
):
    path = tmp_path / "timeline.json"
    flags = ["--timeline-filename", path, *["--mpi"] * (controller == "mpi")]
    train_exactly("pytorch_mnist", tmp_path, *flags, env={"HOROVOD_SHARED_MEMORY": 0}).ok()
    events = json.loads(path.read_text())
    transfer = f"{controller.upper()}_ALLREDUCE"
    steps = collections.Counter(event["pid"] for event in events if event.get("name") == transfer)
    assert max(steps.values()) == 11 and 10 not in steps.values(), "ten steps, and the plan"


def test_what_cannot_be_recorded_is_refused(any_framework, tmp_path):
    mine = write(tmp_path / "mine.py", "print('started')")
    for name, path, message in [
        (mine, mine, "exists already"),
        (mine, mine / "below", "mine.py"),
        ("pytorch_ddp_mnist", tmp_path / "a", "uses torch.distributed"),
        ("live_ranks", tmp_path / "a", "--timeline-filename"),
    ]:
        run = hvdbook("run", name, "--framework", any_framework, "--timeline-filename", path)
        assert "started" not in run.fails_with(message).output
    assert mine.read_text() == "print('started')"
