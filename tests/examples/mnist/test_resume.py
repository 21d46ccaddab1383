"""A resumed run equals an unbroken one."""

import re
import signal

import pytest

from tests.support.equivalence import assert_same_training, exact_flags, train_exactly
from tests.support.jobs import finish, started, write

pytestmark = pytest.mark.core
IN_OWN_FOLDER = """
import os, runpy, sys
sys.path.append(os.path.dirname({path!r}))
os.makedirs(os.environ["HOROVOD_RANK"], exist_ok=True)
os.chdir(os.environ["HOROVOD_RANK"])
runpy.run_path({path!r}, run_name="__main__")
"""
# The kernel kills a process that writes past this size, which is a part of a checkpoint.
KILLED_WHILE_SAVING = """
import os, resource, runpy, signal, sys
sys.path.append(os.path.dirname({path!r}))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
runpy.run_path({path!r}, run_name="__main__")
"""


def resume_within(wrapper, script, folder, tmp_path):
    path = write(tmp_path / "wrapper.py", wrapper.format(path=str(script.path)))
    flags = ["--resume", "--framework", script.framework]
    env = {"PYTHONDONTWRITEBYTECODE": 1}
    return train_exactly(path, folder, *flags, epochs=2, cwd=tmp_path, env=env)


def test_resume_is_exact_when_only_rank_0_sees_the_checkpoint(script, exact_run, halfway, tmp_path):
    run = resume_within(IN_OWN_FOLDER, script, "run", tmp_path).ok()
    run.folder = halfway
    assert_same_training(run.metrics, exact_run(script, 2, 2).metrics, rel=0)
    assert run.metrics[0] == exact_run(script, 2, 1).metrics[0], "epoch 1 must not be run again"
    assert list((tmp_path / "1").iterdir()) == []


@pytest.mark.ci_only_with("gluon_mnist")
def test_a_kill_while_saving_loses_nothing_and_three_ranks_go_on(
    script, exact_run, halfway, tmp_path
):
    (checkpoint,) = halfway.glob("checkpoint.*")
    before = checkpoint.read_bytes()
    killed = resume_within(KILLED_WHILE_SAVING, script, halfway, tmp_path)
    assert killed.status != 0
    assert f"Process 0 exit with status code {128 + signal.SIGXFSZ}" in killed.output
    assert 0 < (halfway / f"partial-{checkpoint.name}").stat().st_size <= 300_000 < len(before)
    assert checkpoint.read_bytes() == before

    run = train_exactly(script.path, halfway, "--resume", ranks=3, epochs=2).ok()
    assert_same_training(run.metrics, exact_run(script, 2, 2).metrics)
    assert [line["world_size"] for line in run.metrics] == [2, 3]
    assert not list(halfway.glob("partial-*"))


@pytest.mark.ci_only_with("pytorch_mnist")
def test_sigterm_to_the_launcher_saves_in_mid_epoch(script, exact_run, tmp_path):
    flags = [*exact_flags(2), "--no-cuda", "--epochs", 2, "--log-interval", 1]
    with started("run", script.path, *flags, "--output-dir", tmp_path) as process:
        next(line for line in process.stdout if b"epoch 1  step 2/" in line)
        process.terminate()
        stopped = finish(process)
    assert stopped.status != 0 and re.search(r"Saved after step \d+ of epoch", stopped.output)
    run = train_exactly(script.path, tmp_path, "--resume", epochs=2).ok()
    assert_same_training(run.metrics, exact_run(script, 2, 2).metrics, rel=1e-12)


@pytest.mark.ci_only_with("module_mnist")
def test_resuming_a_finished_run_only_restores_a_lost_line(script, exact_run, halfway):
    (halfway / "metrics.jsonl").write_text("")  # as after a kill between checkpoint and metrics
    run = train_exactly(script.path, halfway, "--resume").ok()
    assert run.metrics == exact_run(script, 2, 1).metrics
