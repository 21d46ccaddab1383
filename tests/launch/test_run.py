"""`run` under the real horovodrun. Most ranks here import no framework, and so start at once."""

import json
import os
import pty
import shlex
import signal

import pytest

from tests.support.jobs import (
    alive,
    as_in_a_terminal,
    family,
    finish,
    hvdbook,
    started,
    wait_until,
)

SLEEP = "open(f'ready{rank}', 'w').close(); time.sleep(600)"
STUBBORN = f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
{SLEEP}
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["a b", "$(touch x)", "`id`; *", 'it\'s "q" \\', "é\n2", "--log", "-n", "--a=b c", "~"],
        ["", ":", "-mca", "a", "b", "--", "-np", "7", "--mpi", "--help"],
    ],
)
def test_arguments_arrive_unchanged(job, tmp_path, arguments):
    run = hvdbook(*job("print(json.dumps(sys.argv[1:]))"), "--", *arguments, cwd=tmp_path).ok()
    assert run.lines(0) == run.lines(1) == [json.dumps(arguments)]


def test_the_printed_line_is_the_job(job, any_framework):
    code = "print([os.environ[f'HOROVOD_STALL_{n}_TIME_SECONDS'] for n in ('CHECK', 'SHUTDOWN')])"
    run = hvdbook(*job(code), "-np", 3, "-H", "localhost:3").ok()
    line = shlex.split(run.output.splitlines()[0])
    assert line[0].endswith("/horovodrun")
    again = hvdbook("exec", any_framework, "--", *line).ok()
    assert run.lines(2) == again.lines(2) == ["['60', '1800']"]


def test_a_failing_rank_ends_the_job_with_its_status(job):
    run = hvdbook(*job("sys.exit(7) if rank else time.sleep(600)"), timeout=60)
    assert run.fails_with().status == 7


@pytest.mark.parametrize(
    ("signum", "code"),
    [(signal.SIGINT, SLEEP), (signal.SIGTERM, SLEEP), (signal.SIGTERM, STUBBORN)],
    ids=["ctrl-c", "sigterm", "stubborn ranks"],
)
def test_a_signal_leaves_no_process(job, tmp_path, signum, code):
    with started(*job(code), cwd=tmp_path, preexec_fn=as_in_a_terminal) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        processes = family(process)
        process.send_signal(signum)
        assert process.wait(60) == -signum
        assert len(processes) >= 3 and alive(processes) == []
        finish(process).fails_with(f"stopped by {signum.name}")


def test_even_sigkill_ends_the_ranks(job, tmp_path):
    """With no chance to clean up, this rests on horovodrun passing SIGTERM on, to mpirun too."""
    with started(*job(SLEEP), cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        processes = family(process)
        process.kill()
        wait_until(lambda: not alive(processes), timeout=30)


def test_ranks_learn_whether_the_output_is_a_terminal(job):
    words = job("print('terminal', os.getenv('TTY_INTERACTIVE'))")
    assert hvdbook(*words).ok().lines(0) == ["terminal None"]
    ours, theirs = pty.openpty()
    with started(*words, stdout=theirs) as process:
        assert process.wait(60) == 0
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"terminal 1" in terminal.read(4096)
