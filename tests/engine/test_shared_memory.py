"""The allreduce through shared memory is as safe as the one that it replaces."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import alive, finish, hvdbook, started, wait_until, write
from tests.support.ranks import assert_cases_pass

core, cluster = pytest.mark.core, pytest.mark.cluster
START = """
import horovod.torch as hvd, json, os, time, torch
hvd.init()
"""
TELL_THE_WAY = """
reach = hvd.mpi_ops._basics.MPI_LIB_CTYPES.horovod_shared_memory_reach(0)
total = hvd.allreduce(torch.ones(3_000_000), op=hvd.Sum)
print(json.dumps([reach, total.unique().tolist()]))
"""
THE_OLD_WAY, SHARED = [0, [2.0]], [2, [2.0]]


@pytest.mark.parametrize(
    ("ranks", "options", "reach"),
    [
        pytest.param(2, ["--gloo"], "all ranks", id="2"),
        pytest.param(3, ["--gloo"], "all ranks", id="3", marks=core),
        pytest.param(5, ["--gloo"], "all ranks", id="5"),
        pytest.param(5, ["--gloo", "-H", "localhost:3,127.0.0.1:2"], "each host", id="3+2"),
    ],
)
def test_random_allreduces_have_gloos_results(pytorch, ranks, options, reach):
    assert_cases_pass(pytorch, ["pytorch_sums"], ranks, options, {"REACH": reach})


def ways_of_both_ranks(folder, before_init="", wrapper="", **options):
    script = write(folder / "way.py", before_init + START + TELL_THE_WAY)
    rank = ["sh", "-c", f'{wrapper} exec python "$0"', script]
    run = hvdbook("exec", "pytorch", "--", "horovodrun", "-np", 2, "--gloo", *rank, **options).ok()
    return [json.loads(run.lines(rank)[-1]) for rank in range(2)]


@pytest.mark.parametrize(
    "obstacle",
    [
        "if os.environ['HOROVOD_RANK'] == '1': os.environ['HOROVOD_SHARED_MEMORY'] = '0'",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))",
    ],
    ids=["one-rank-declines", "no-room"],
)
def test_where_one_rank_cannot_share_all_go_the_old_way(pytorch, tmp_path, obstacle):
    assert ways_of_both_ranks(tmp_path, f"import os, resource\n{obstacle}") == [THE_OLD_WAY] * 2


@cluster
def test_ranks_in_separate_containers_go_the_old_way(pytorch, tmp_path):
    contained = 'unshare --pid --fork --mount-proc python "$0"; exit;'
    assert ways_of_both_ranks(tmp_path, wrapper=contained) == [THE_OLD_WAY] * 2


@cluster
def test_it_needs_no_room_in_dev_shm(pytorch, tmp_path):
    shrink = 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", shrink, "-", sys.executable, "-m", "hvdbook"]
    assert ways_of_both_ranks(tmp_path, command=command) == [SHARED] * 2


GROWTH = """
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024
tensors = [torch.ones(25_000_000), torch.ones(5_000_000), torch.ones(5_000_000)]
open("/proc/self/clear_refs", "w").write("5")  # forget the peak so far
before = megabytes("VmRSS:")
hvd.allreduce_(tensors[0], op=hvd.Sum)
hvd.grouped_allreduce_(tensors[1:], op=hvd.Sum)
print(json.dumps([megabytes("VmHWM:") - before, [tensor[-1].item() for tensor in tensors]]))
"""


def test_a_large_tensor_needs_no_large_buffer(pytorch, tmp_path):
    """Nor does a group, whose 40 MB would go through the fusion buffer."""
    run = hvdbook("run", write(tmp_path / "large.py", START + GROWTH)).ok()
    growth, sums = json.loads(run.lines(0)[-1])
    assert sums == [2, 2, 2] and growth < 15


SUMMING = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # to see this rank's error, and not the launcher's
zeros = torch.zeros(20_000_000)
hvd.allreduce_(zeros, name="zeros")
open(f"pid{hvd.rank()}", "w").write(str(os.getpid()))
while True:
    hvd.allreduce_(zeros, name="zeros")
"""


def summing_job(folder, *flags, **options):
    return started("run", write(folder / "sums.py", START + SUMMING), *flags, cwd=folder, **options)


def ranks_of(folder, count):
    files = [folder / f"pid{rank}" for rank in range(count)]
    wait_until(lambda: all(file.exists() and file.read_text() for file in files))
    return [psutil.Process(int(file.read_text())) for file in files]


def memory_file_of(process):
    descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
    (found,) = [each for each in descriptors if "memfd:horovod" in os.path.realpath(each)]
    return found


def test_the_memory_has_no_name_and_ends_with_ranks_that_are_killed(pytorch, tmp_path):
    before = set(os.listdir("/dev/shm"))
    with summing_job(tmp_path) as job:
        ranks = ranks_of(tmp_path, 2)
        facts = memory_file_of(ranks[0]).stat()
        for rank in ranks:
            rank.kill()
        assert finish(job, 60).status != 0
    assert facts.st_nlink == 0 and stat.S_IMODE(facts.st_mode) == 0o600
    assert facts.st_size < 5 * 2**20
    assert set(os.listdir("/dev/shm")) == before


@cluster
def test_another_user_cannot_open_the_memory(pytorch, tmp_path):
    with summing_job(tmp_path) as job:
        ranks = ranks_of(tmp_path, 2)
        read = ["head", "-c1", memory_file_of(ranks[0])]
        own = subprocess.run(read, capture_output=True)
        other = subprocess.run(read, capture_output=True, user="nobody", env={"LC_ALL": "C"})
        ranks[0].kill()
        finish(job, 60)
    assert own.returncode == 0
    assert b"Permission denied" in other.stderr


TWO_HOSTS = ["-H", "localhost:2,127.0.0.1:1"]


@pytest.mark.parametrize(
    ("hosts", "victim", "blow", "message"),
    [
        ([], 1, signal.SIGKILL, "Rank 1 has ended"),
        ([], 1, signal.SIGSTOP, "Rank 1 does not answer"),
        pytest.param(TWO_HOSTS, 2, signal.SIGSTOP, "Timed out", marks=pytest.mark.full),
    ],
    ids=["dies", "stops", "stops-on-another-host"],
)
def test_a_rank_that_fails_in_mid_collective_ends_the_others(
    pytorch, tmp_path, hosts, victim, blow, message
):
    env = {"HOROVOD_GLOO_TIMEOUT_SECONDS": 10}
    with summing_job(tmp_path, "-np", 3, *hosts, env=env) as job:
        ranks = ranks_of(tmp_path, 3)
        ranks[victim].send_signal(blow)
        run = finish(job, 90)
    assert run.status != 0 and not alive(ranks)
    assert message in run.output, run.output
    survivors = {str(rank) for rank in range(3) if rank != victim}
    assert set(re.findall(r"\[(\d)\]<stderr>:.*HorovodInternalError", run.output)) == survivors


ELASTIC = """
@hvd.elastic.run
def train(state):
    reach = hvd.mpi_ops._basics.MPI_LIB_CTYPES.horovod_shared_memory_reach(0)
    total = hvd.allreduce(torch.ones(500_000), name="before", op=hvd.Sum)
    print(json.dumps([reach, total.unique().tolist()]), flush=True)
    if hvd.rank() == 2:
        os.kill(os.getpid(), 9)
    hvd.allreduce(torch.ones(500_000), name="after")

train(hvd.elastic.TorchState(step=0))
"""


@pytest.mark.full
def test_an_elastic_job_shares_memory_again_after_losing_a_host(pytorch, tmp_path):
    script = write(tmp_path / "elastic.py", START + ELASTIC)
    elastic = ["-np", 3, "--min-np", 2, *TWO_HOSTS, "--network-interface", "lo"]
    run = hvdbook("exec", pytorch, "--", "horovodrun", *elastic, "python", script, timeout=120).ok()
    assert [json.loads(line) for line in run.lines(1)] == [[1, [3.0]], SHARED]
