"""A job ends when its output is lost or its ranks are done, and Ctrl-Z suspends all of it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hvdbook.envs.environments import home
from tests.support.jobs import alive, family, finish, hvdbook, started, wait_until, write

CHATTER = """
open(f'ready{rank}', 'w').close()
while True:
    print("x" * 1000, flush=True)
"""
SUMMING = """
import horovod.torch as hvd, torch
hvd.init()
open(f"pid{rank}", "w").write(str(os.getpid()))
while not hvd.broadcast_object(os.path.exists("go")):
    time.sleep(0.2 * rank)  # so that the other is in the middle of a collective
    hvd.allreduce(torch.ones(4_000_000))
"""


@pytest.fixture(params=["run", "horovodrun"])
def launch(request, job, any_framework, controller):
    """The words for a job, through `run` or with Horovod's launcher alone."""
    if request.param == "horovodrun" and controller == "mpi":
        pytest.skip("horovodrun becomes mpirun, which is not ours")

    def words(code):
        through_run = job(code)
        bare = ["horovodrun", "-np", 2, "--gloo", "python", through_run[1]]
        return through_run if request.param == "run" else ["exec", any_framework, "--", *bare]

    return words


def test_a_reader_that_has_had_enough_ends_the_job(launch, tmp_path):
    with started(*launch(CHATTER), cwd=tmp_path, stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        processes = family(process)
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(60) == 128 + signal.SIGPIPE
        assert alive(processes) == []
        assert b"Traceback" not in process.stderr.read()


def test_a_disk_that_fills_under_the_log_ends_the_job(launch, tmp_path):
    """A limit on the size of files is the same to a writer."""
    limited = ["prlimit", "--fsize=200000000", sys.executable, "-m", "hvdbook"]
    with (tmp_path / "log").open("wb") as log:
        log.seek(199_900_000)
        options = {"stdout": log, "stderr": subprocess.PIPE, "cwd": tmp_path}
        with started(*launch(CHATTER), command=limited, **options) as process:
            errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 1
    assert errors.count("output cannot be written") == 1 and "Traceback" not in errors, errors


def test_a_child_in_the_background_does_not_keep_the_job_alive(launch, tmp_path):
    code = """
child = subprocess.Popen(["sleep", "600"])
sys.stdout.buffer.write(b"no UTF-8: \\xff\\n")
print(child.pid, flush=True)
"""
    run = hvdbook(*launch(code), timeout=60).ok()
    children = [int(run.lines(rank)[-1]) for rank in range(2)]
    wait_until(lambda: not alive(map(psutil.Process, filter(psutil.pid_exists, children))), 10)


def test_ctrl_z_suspends_the_ranks_for_longer_than_gloos_timeout(pytorch, launch, tmp_path):
    words = [pytorch if word in ("mxnet", "tensorflow") else word for word in launch(SUMMING)]
    options = {"env": {"HOROVOD_GLOO_TIMEOUT_SECONDS": 5}, "process_group": 0, "cwd": tmp_path}
    with started(*words, **options) as process:
        files = [tmp_path / "pid0", tmp_path / "pid1"]
        wait_until(lambda: all(file.exists() and file.read_text() for file in files))
        all_three = [
            psutil.Process(process.pid),
            *(psutil.Process(int(f.read_text())) for f in files),
        ]
        process.send_signal(signal.SIGTSTP)
        try:
            wait_until(lambda: {each.status() for each in all_three} == {"stopped"}, 10)
            time.sleep(6)
        finally:
            process.send_signal(signal.SIGCONT)
        (tmp_path / "go").touch()
        finish(process, 60).ok()


def test_ranks_end_when_horovodrun_is_killed(any_framework, tmp_path):
    code = "import os, time; open(f'ready{os.getpid()}', 'w'); time.sleep(600)"
    words = ["exec", any_framework, "--", "horovodrun", "-np", 2, "--gloo", "python", "-c", code]
    with started(*words, cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        processes = family(process)
        process.kill()
        wait_until(lambda: not alive(processes), 30)


def test_a_home_that_cannot_be_written_is_not_needed(job):
    nowhere = {"HOME": f"{os.devnull}/home", "HVDBOOK_HOME": home()}
    assert hvdbook(*job("print('trained')"), env=nowhere).ok().lines(1) == ["trained"]


def test_a_full_disk_under_any_commands_output_is_one_line():
    with open("/dev/full", "wb") as full:
        options = {"stdout": full, "stderr": subprocess.PIPE, "env": {"PYTHONUNBUFFERED": None}}
        with started("list", **options) as process:
            errors = process.communicate(timeout=60)[1].decode()
    assert (process.returncode, errors) == (1, "hvdbook: [Errno 28] No space left on device\n")


DIES_EARLY = """
import os, signal, sys
import horovod.torch as hvd
if os.environ["HOROVOD_RANK"] == sys.argv[1]:
    os.kill(os.getpid(), signal.SIGKILL)
hvd.init()

@hvd.elastic.run
def train(state):
    print("together", hvd.allgather_object(hvd.rank()), flush=True)

train(hvd.elastic.TorchState(step=0))
"""


@pytest.mark.parametrize("victim", [0, pytest.param(2, marks=pytest.mark.full)])
def test_an_elastic_job_goes_on_without_a_worker_that_dies_as_it_starts(pytorch, tmp_path, victim):
    script = write(tmp_path / "elastic.py", DIES_EARLY)
    run = hvdbook("run", script, "-np", 3, victim, timeout=120).ok()
    assert run.output.count("together [0, 1]") == 2, run.output
