"""Bare mpirun: Open MPI's with the build here, and MPICH's with a stock Horovod."""

import json
import os
from pathlib import Path

import psutil
import pytest

from tests.support.equivalence import assert_same_training, exact_flags
from tests.support.jobs import family, finish, hvdbook, started, wait_until, write
from tests.support.recipes import metrics

MPIRUN = "mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-np", 2


@pytest.mark.cluster
def test_bare_mpirun_equals_horovodrun(skeleton, exact_run, tmp_path):
    words = [
        "--bind-to",
        "none",
        "python",
        skeleton.path,
        *exact_flags(2),
        "--no-cuda",
        "--epochs",
        1,
    ]
    hvdbook("exec", "pytorch", "--", *MPIRUN, *words, "--output-dir", tmp_path).ok()
    assert_same_training(metrics(tmp_path), exact_run(skeleton, 2, 1).metrics)


@pytest.mark.cluster
@pytest.mark.parametrize(("flags", "bound"), [([], True), (["--bind-to", "none"], False)])
def test_the_probe_finds_that_mpirun_binds_unless_told_not_to(any_framework, probe, flags, bound):
    words = [*MPIRUN, *flags, "python", probe, any_framework, "--json"]
    report = json.loads(hvdbook("exec", any_framework, "--", *words).ok().output.splitlines()[-1])
    assert [len(rank["usable_cores"]) == 1 for rank in report["ranks"]] == [bound] * 2
    costly = bound and psutil.cpu_count(logical=False) > 1
    assert ("bound" in [found["name"] for found in report["findings"]]) == costly


WAITS = """
import os, time
import horovod.torch as hvd
hvd.init()
hvd.allgather_object(0)
open(f"ready-{os.getpid()}", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
"""


@pytest.mark.cluster
@pytest.mark.parametrize("hosts", [[], ["-H", "localhost:1,127.0.0.1:1"]])
def test_ranks_on_one_machine_listen_on_no_port(pytorch, tmp_path, hosts):
    script = write(tmp_path / "waits.py", WAITS)
    with started("run", script, "--mpi", *hosts, cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2 or process.poll() is not None)
        ranks = [each for each in family(process) if (tmp_path / f"ready-{each.pid}").exists()]
        states = [socket.status for rank in ranks for socket in rank.net_connections()]
        (tmp_path / "go").touch()
        finish(process).ok()
    assert len(ranks) == 2 and psutil.CONN_LISTEN not in states


@pytest.mark.cluster
@pytest.mark.skipif(not os.getenv("STOCK_HOROVOD"), reason="STOCK_HOROVOD names no environment")
def test_the_skeleton_and_the_probe_run_unedited_on_a_stock_horovod(
    skeleton, probe, exact_run, tmp_path
):
    programs = Path(os.environ["STOCK_HOROVOD"], "bin")
    mpirun = {"command": [programs / "mpirun", "-np", 2, programs / "python"]}
    report = json.loads(hvdbook(probe, "pytorch", "--json", **mpirun).ok().output.splitlines()[-1])
    assert report["ranks"][0]["build"] == "stock"
    versions = report["ranks"][1]["versions"]
    assert versions["python"].startswith("3.9.") and versions["pytorch"].startswith("2.1.")

    flags = *exact_flags(2), "--no-cuda", "--output-dir", tmp_path, "--resume", "--epochs"
    for epochs in (1, 2):
        run = hvdbook(skeleton.path, *flags, epochs, **mpirun).ok()
    assert "Resuming" in run.output and "the same weights" in run.output
    assert_same_training(metrics(tmp_path), exact_run(skeleton, 2, 2).metrics)
