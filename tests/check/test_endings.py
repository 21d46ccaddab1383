"""Scripts that crash, stall, dawdle or never end; and words that the command refuses."""

import textwrap

import pytest

from tests.check.running import SCRIPTS, check, edited, place_of
from tests.conftest import set_up
from tests.support.jobs import hvdbook, write

LINE = SCRIPTS / "line.py"


def test_a_crash_shows_its_traceback(pytorch, tmp_path):
    path = edited(LINE, tmp_path, ("# between", "1 / (1 - hvd.rank())"))
    cause = check(path, cwd=tmp_path).gives({"crashed": "error"}, status=2).cause("crashed")
    assert cause.startswith("Rank 1 failed after 1 step(s):\nTraceback")
    assert "1 / (1 - hvd.rank())" in cause and cause.endswith("ZeroDivisionError: division by zero")
    assert "observer" not in cause


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("print('all done')", "no-step", "all done"),
        ("def broken(:", "crashed", "SyntaxError"),
        ("import sys; sys.exit('no data here')", "crashed", "no data here"),
        ("import os; os.abort()", "crashed", "The job ended with status"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "crashed", "--odd $(words)"),
        ("import time; time.sleep(1000)", "timeout", "for 3 s"),
    ],
)
def test_no_evidence_is_no_pass(any_framework, tmp_path, code, name, words):
    path = write(tmp_path / "my script.py", code)
    report = check(path, "--framework", any_framework, "--timeout", 3, "--odd", "$(words)")
    assert words in report.gives({name: "error"}, status=2).cause(name)
    assert report.names("checked") == set() and "not-averaged" in report.names("not_checked")


@pytest.mark.more
@pytest.mark.parametrize(
    "code",
    [
        "from lightning.pytorch.strategies import HorovodStrategy",
        "import lightning; lightning.pytorch.strategies.HorovodStrategy()",
        "import lightning; lightning.Trainer(strategy='horovod')",
    ],
    ids=["import", "attribute", "name"],
)
def test_lightnings_missing_strategy_points_to_the_recipe(pytorch, tmp_path, code):
    report = check(write(tmp_path / "train.py", code), "--framework", "pytorch", cwd=tmp_path)
    assert "pytorch_lightning_mnist" in report.gives({"crashed": "error"}, status=2).fix("crashed")


@pytest.mark.more
def test_a_script_for_one_process_is_told_so(pytorch):
    report = check(SCRIPTS / "plain.py").gives({"not-distributed": "error"}, status=2)
    assert "neither Horovod nor torch.distributed" in report.cause("not-distributed")


@pytest.mark.more
def test_a_tensorflow_1_session_is_named(tmp_path):
    set_up("tensorflow")
    code = """
        import horovod.tensorflow as hvd
        import tensorflow.compat.v1 as tf

        tf.disable_eager_execution()
        hvd.init()
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
        step = optimizer.minimize(tf.square(tf.Variable(1.0)))
        with tf.train.MonitoredTrainingSession() as session:
            session.run(step)
    """
    report = check(write(tmp_path / "train.py", textwrap.dedent(code))).gives(
        {"no-step": "error"}, status=2
    )
    assert "TensorFlow 1 session" in report.cause("no-step")


def test_text_that_the_terminal_cannot_show_is_escaped(any_framework, tmp_path):
    path = write(tmp_path / "train.py", "raise ValueError('données')")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    run = hvdbook("check", path, "--framework", any_framework, env=ascii_only)
    assert run.status == 2 and "ValueError: donn\\xe9es" in run.output, run.output


def test_an_endless_script_is_stopped_and_the_text_says_what_was_not_seen(pytorch, tmp_path):
    path = edited(LINE, tmp_path, ("range(10)", "range(10**9)"), (" * hvd.size()", ""))
    text = hvdbook("check", path, "--seconds", 1).ok().output
    held, not_checked, note = text.split("\n\n")[1:4]
    assert "stopped at the limit of --seconds" in text and text.endswith("0 warning(s).\n")
    assert "the ranks start equal" in held and "no-broadcast" not in held
    assert "No second epoch was seen" in not_checked and "overlap" not in not_checked
    assert note.endswith("\n           learning_rate = learning_rate * hvd.size()")


def test_ranks_in_different_collectives_are_each_named_with_their_line(pytorch, tmp_path):
    code = 'if hvd.rank() and _step == 3:\n        hvd.allreduce(inputs, name="extra")'
    path = edited(LINE, tmp_path, ("# between", code))
    cause = check(path, cwd=tmp_path).gives({"stall": "error"}).cause("stall")
    first, second = cause.split(" Rank 1")
    assert "waits in all" in first and "line.py:" in first
    assert f"waits in allreduce.extra at {place_of(path, 'extra')}" in second


def test_a_rank_that_does_nothing_is_named_with_its_line(pytorch, tmp_path):
    code = "import time\nwhile hvd.rank():\n    time.sleep(0.5)\nhvd.barrier()"
    path = edited(LINE, tmp_path, ("# after", code))
    cause = check(path, cwd=tmp_path).gives({"stall": "error"}).cause("stall")
    assert f"waits in barrier at {place_of(path, 'barrier')}" in cause
    assert f"is idle at {place_of(path, 'sleep')}" in cause


@pytest.mark.parametrize(
    "wait",
    [
        "while time.time() < until: pass",
        pytest.param("time.sleep(until - time.time()); time.sleep(4)", marks=pytest.mark.full),
    ],
)
def test_a_rank_that_is_merely_slow_is_no_stall(pytorch, tmp_path, wait):
    code = f"import time\nuntil = time.time() + 22\nif hvd.rank():\n    {wait}\nhvd.barrier()"
    check(edited(LINE, tmp_path, ("# after", code))).gives({})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pytorch_minimal", "-np", 1], "-np must be from 2"),
        (["pytorch_minimal", "--steps", 1], "--steps must be at least 2"),
        (["pytorch_minimal", "-H", "node1:1,node2:1"], "runs on this machine only"),
        (["pytorch_minimal", "--against", "keras_minimal"], "two scripts of one framework"),
        (["pytorch_minimal", "--against-flags=-x"], "needs --against"),
        (["missing.py"], "there is no file missing.py"),
        (["collectives"], "is a notebook"),
        (["pytorch_minimal", "--use-env", "nowhere"], "nowhere lacks bin/python"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_status_2(words, message):
    assert hvdbook("check", *words).fails_with(message).status == 2
