"""An elastic job takes its hosts in order, and can end while it waits for more of them."""

import contextlib
import signal

import psutil
import pytest

from hvdbook.launch.hosts import loopback_names
from tests.support.jobs import alive, family, hvdbook, started, wait_until, write

LOSES_A_WORKER = """
import os
import horovod.torch as hvd
hvd.init()
with open(f"pid{hvd.rank()}", "w") as file:
    file.write(str(os.getpid()))

@hvd.elastic.run
def train(state):
    if hvd.rank() == 1:
        os._exit(3)
    hvd.allgather_object(0)

train(hvd.elastic.TorchState(step=0))
"""


@pytest.mark.parametrize("from_a_file", [False, True])
def test_ranks_follow_the_order_of_the_hosts(any_framework, tmp_path, from_a_file):
    names = loopback_names(5)[::-1]
    entries = [f"{name}:1" for name in names]
    file = write(tmp_path / "hosts", "\n".join(entries))
    hosts = ["--hosts-from", file] if from_a_file else ["-H", ",".join(entries)]
    script = write(tmp_path / "where.py", "import os\nprint(os.environ['HOROVOD_HOSTNAME'])")
    run = hvdbook("run", script, "--framework", any_framework, "-np", 5, "--min-np", 5, *hosts).ok()
    assert [run.lines(rank) for rank in range(5)] == [[name] for name in names]


@contextlib.contextmanager
def waiting_for_hosts(folder, seconds):
    """Horovod's launcher alone, as `run` would kill one that does not end."""
    script = write(folder / "elastic.py", LOSES_A_WORKER)
    hosts = ["-H", "localhost:1,127.0.0.1:1", "--network-interface", "lo"]
    launcher = ["horovodrun", "-np", 2, "--min-np", 2, "--elastic-timeout", seconds, *hosts]
    words = ["exec", "pytorch", "--", *launcher, "python", script]
    notice = f"needs 2 workers, and has 1 left. Waiting up to {seconds} s"
    log = folder / "log"
    with log.open("w") as output, started(*words, cwd=folder, stdout=output) as process:
        try:
            wait_until(lambda: notice in log.read_text(), 60)
            yield process
        finally:
            process.kill()


def test_a_signal_ends_the_wait(pytorch, tmp_path):
    with waiting_for_hosts(tmp_path, seconds=600) as process:
        workers = family(process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) != 0
    assert workers and not alive(workers)
    log = (tmp_path / "log").read_text()
    assert "A signal has stopped the job" in log and "\nTraceback" not in log, log


def test_the_wait_times_out_even_if_the_last_worker_dies(pytorch, tmp_path):
    with waiting_for_hosts(tmp_path, seconds=5) as process:
        psutil.Process(int((tmp_path / "pid0").read_text())).kill()
        assert process.wait(30) != 0
    log = (tmp_path / "log").read_text()
    assert "Timed out waiting for minimum number of slots" in log and "\nTraceback" not in log, log


FREEZES = """
import os, signal, time
import horovod.torch as hvd
hvd.init()
first_rank = hvd.rank()

@hvd.elastic.run
def train(state):
    if hvd.size() == 3:
        hvd.allgather_object(0)
        if first_rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        if first_rank == 2:  # slow, for longer than the launcher waits for a frozen worker
            time.sleep(30)
    print("going on with", hvd.allgather_object(first_rank))

train(hvd.elastic.TorchState(step=0))
"""


def test_a_frozen_worker_is_named_and_left_behind_and_a_slow_one_is_not(pytorch, tmp_path):
    script = write(tmp_path / "freezes.py", FREEZES)
    sooner = {"HOROVOD_GLOO_TIMEOUT_SECONDS": 8}
    run = hvdbook("run", script, "-np", 3, env=sooner, timeout=120).ok()
    assert run.output.count("has not answered") == 1 and "Worker localhost[0] has" in run.output
    assert run.lines(1) == run.lines(2) == ["going on with [1, 2]"]
