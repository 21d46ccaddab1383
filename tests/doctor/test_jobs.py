"""Each finding that one machine can give, from a real job. tests/cluster has those of two hosts."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.driver import build_driver
from tests.support.jobs import (
    SAMPLE,
    alive,
    family,
    finish,
    hvdbook,
    started,
    wait_until,
    write,
)

# It starts late. Later, other threads compete with it for the second in which it computes.
LATE_AND_SLOW = """
import threading
time.sleep(35)  # longer than Gloo waits by default
def compete(end):
    while time.time() < end: pass
def slowed(function):
    def call():
        for _ in range(9): threading.Thread(target=compete, args=[time.time() + 1.5]).start()
        return function()
    return call
def on_import(event, args):
    if event == "import" and args[0].startswith("horovod") and not done:
        frame = sys._getframe()
        while "work_rate" not in frame.f_globals:
            frame = frame.f_back
        probe = frame.f_globals
        done.append(probe.update(work_rate=slowed(probe["work_rate"])))
done = []
sys.addaudithook(on_import)
"""


def report_of(run):
    report = json.loads(run.output.splitlines()[-1])
    assert report["ok"] == (run.status == 0), run.output
    return report


def findings(report, name):
    return [found for found in report["findings"] if found["name"] == name]


def doctor(framework, *flags, **options):
    return report_of(hvdbook("doctor", framework, "--json", *flags, **options))


def on_rank_1(folder, code):
    """Variables with which that rank, and no other process, runs this code as Python starts."""
    guard = f"import os\nif os.getenv('HOROVOD_RANK') == '1':\n    exec({code!r}, {{}})\n"
    write(folder / "sitecustomize.py", guard)
    return {"env": {"PYTHONPATH": folder}}


def copy_of_horovod(framework, folder):
    (theirs,) = install.ensure(FRAMEWORKS[framework]).path.glob("lib/*/site-packages/horovod")
    return shutil.copytree(theirs, folder / "horovod", ignore=shutil.ignore_patterns("*.pyc"))


def test_a_sound_machine_gets_its_table_and_no_error(framework):
    output = hvdbook("doctor", framework, "--data-dir", SAMPLE, "--no-cuda").ok().output
    host, cores = os.uname().nodename, len(os.sched_getaffinity(0))
    threads = max(min(os.cpu_count() // 2, cores), 1)
    rows = re.findall(
        rf"(?m)^{host} +(\d) +(\d) +CPU +{threads} +{cores} of \d+ +([\d.]+)$", output
    )
    assert [row[:2] for row in rows] == [("0", "0"), ("1", "1")], output
    assert re.search(
        rf"Versions .* {framework} [\d.]+.*horovod 0.28.1\nBuilt with .*Gloo\n", output
    )
    assert "Gloo to coordinate, shared memory for allreduce\n" in output
    assert "\nHorovod     the Cookbook's build\n" in output
    speed = re.search(r"Allreduce +([\d.]+) ms for one number, (\d+) MB/s", output)
    assert min(float(speed[1]), float(speed[2]), float(rows[1][2])) > 0
    assert "\n0 error(s)" in output and "NOTE threads-unset" in output


def test_json_stands_alone_on_stdout_and_names_threads_and_gpus(any_framework, tmp_path):
    build_driver(tmp_path)
    env = {"LD_LIBRARY_PATH": tmp_path, "OMP_NUM_THREADS": os.cpu_count()}
    run = hvdbook("doctor", any_framework, "--json", env=env, stderr=subprocess.DEVNULL).ok()
    report = json.loads(run.output)
    assert list(report) == ["ranks", "using", "shared_memory", "allreduce", "findings", "ok"]
    assert "OMP_NUM_THREADS=" in findings(report, "too-many-threads")[0]["cure"]
    assert "ranks 0, 1" in findings(report, "shared-gpu")[0]["cause"]
    assert "--gpu" in findings(report, "no-nccl")[0]["cure"]


@pytest.mark.parametrize(
    ("flags", "switch", "way"),
    [
        ([], 0, "Gloo"),
        (["-np", 3, "-H", "localhost:2,127.0.0.1:1"], 1, "shared memory within each host and Gloo"),
    ],
    ids=["turned-off", "two-hosts"],
)
def test_it_tells_what_carries_the_allreduce(any_framework, flags, switch, way):
    run = hvdbook("doctor", any_framework, *flags, env={"HOROVOD_SHARED_MEMORY": switch}).ok()
    assert f"Gloo to coordinate, {way} " in run.output


@pytest.mark.full
def test_a_late_slow_rank_with_another_horovod_is_named(any_framework, tmp_path):
    init = copy_of_horovod(any_framework, tmp_path / "old") / "__init__.py"
    init.write_text(init.read_text().replace("0.28.1", "0.28.0"))
    code = f"import sys, time; sys.path.insert(0, {str(tmp_path / 'old')!r}){LATE_AND_SLOW}"
    report = doctor(any_framework, **on_rank_1(tmp_path, code))
    assert "0.28.1 for rank 0" in findings(report, "versions-differ")[0]["cause"]
    late, slow = (found["cause"] for found in findings(report, "straggler"))
    assert re.search(r"waited \d+ s for rank 1 ", late) and "times as fast as rank 1 " in slow
    assert not report["ok"]


def test_a_horovod_built_for_another_version_is_found(any_framework, tmp_path):
    path = copy_of_horovod(any_framework, tmp_path) / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {any_framework: "1.0.0"}))
    report = doctor(any_framework, env={"PYTHONPATH": tmp_path})
    (found,) = report["findings"]
    assert found["name"] == "framework-version" and f"{any_framework} 1.0.0" in found["cause"]
    assert not report["ok"]


def test_a_copy_of_the_probe_finds_that_torchrun_leaves_each_process_alone(
    pytorch, probe, tmp_path
):
    words = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", probe]
    run = hvdbook(
        "exec", "pytorch", "--", "env", "-u", "PYTHONPATH", *words, "pytorch", cwd=tmp_path
    )
    assert run.status != 0 and "ERROR alone\n  Cause: 2 processes were started" in run.output


def test_a_rank_that_never_comes_ends_in_an_error_and_leaves_nothing(any_framework, tmp_path):
    stuck = on_rank_1(
        tmp_path, f"import time; open({str(tmp_path / 'up')!r}, 'w'); time.sleep(900)"
    )
    with started("doctor", any_framework, "--json", "--timeout", 8, **stuck) as process:
        wait_until((tmp_path / "up").exists)
        processes = family(process)
        report = report_of(finish(process, 60))
    assert "After 8 s" in findings(report, "timeout")[0]["cause"]
    assert not report["ok"] and not alive(processes)


@pytest.mark.full
def test_a_job_in_which_no_rank_speaks_is_ended_too(any_framework, tmp_path):
    write(
        tmp_path / "sitecustomize.py",
        "import os, time\nif os.getenv('HOROVOD_RANK'): time.sleep(900)",
    )
    report = doctor(any_framework, "--timeout", 1, env={"PYTHONPATH": tmp_path}, timeout=60)
    assert "had not reported after 1 s" in findings(report, "timeout")[0]["cause"]


@pytest.mark.full
def test_data_that_never_answers_is_an_error(any_framework, tmp_path):
    os.mkfifo(tmp_path / "dead mount")
    report = doctor(any_framework, "--data-dir", tmp_path / "dead mount")
    assert "did not respond" in findings(report, "data-missing")[0]["cause"]


def test_without_its_framework_the_probe_says_so(probe):
    run = hvdbook(probe, "pytorch", command=[sys.executable, "-S", "-I"])
    run.fails_with("ERROR failed", "'torch'")
