"""GPUs, threads, and launches that leave each process alone."""

import os

import pytest

from hvd_utils import cores, devices, guards
from tests.support.jobs import write


@pytest.mark.parametrize(
    ("gpus", "shown", "chosen"),
    [
        pytest.param(4, ["all"] * 4, [0, 1, 2, 3], id="one a rank"),
        pytest.param(8, ["all"] * 2, [0, 1], id="some to spare"),
        pytest.param(1, ["0", "1", "2"], [0, 0, 0], id="each shown its own"),
        pytest.param(0, ["all"] * 2, [None, None], id="none"),
    ],
)
def test_gpu_choice_on_two_hosts(gpus, shown, chosen):
    assert [devices.choose_gpu(gpus, rank) for rank in range(len(shown))] == chosen
    guards.check_gpus([(host, *gpu) for host in "ab" for gpu in zip(shown, chosen)])


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 2), (2, 3), (4, 8)])
def test_too_few_gpus(gpus, ranks):
    placements = [("crowded", "all", devices.choose_gpu(gpus, rank)) for rank in range(ranks)]
    with pytest.raises(SystemExit, match=r"crowded has more ranks than GPUs\. Lower -np"):
        guards.check_gpus([("roomy", "all", 0), *placements])


@pytest.mark.parametrize(
    "variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
)
def test_processes_that_are_each_alone(monkeypatch, variable):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # a lone process inside an allocation is fine
    monkeypatch.setenv(variable, "1")
    guards.check_size("horovodrun")
    monkeypatch.setenv(variable, "4")
    with pytest.raises(SystemExit, match="4 processes were started, but Horovod sees 1"):
        guards.check_size("horovodrun")


@pytest.fixture
def host(monkeypatch):
    def describe(count, usable):
        monkeypatch.setattr(os, "cpu_count", lambda: count)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(usable)))
        monkeypatch.setattr(cores, "MEMBERSHIP", cores.Path(os.devnull))
        monkeypatch.setenv("OMP_NUM_THREADS", "")

    return describe


@pytest.mark.parametrize(
    ("count", "usable", "ranks", "threads"), [(64, 64, 8, 8), (64, 4, 8, 4), (2, 2, 3, 1)]
)
def test_threads(host, monkeypatch, count, usable, ranks, threads):
    host(count, usable)
    assert cores.thread_count(ranks) == threads
    for choice in ("5", "5,2"):
        monkeypatch.setenv("OMP_NUM_THREADS", choice)
        assert cores.thread_count(ranks) == 5


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/mine", {"jobs/cpu.max": "800000 100000", "jobs/mine/cpu.max": "max 100000"}),
        (
            "4:cpu:/mine",
            {"cpu/mine/cpu.cfs_quota_us": "800000", "cpu/mine/cpu.cfs_period_us": "100000"},
        ),
    ],
    ids=["cgroups v2", "cgroups v1"],
)
def test_a_quota_replaces_the_hosts_cores(host, monkeypatch, tmp_path, membership, files):
    host(64, 64)
    for name, text in files.items():
        write(tmp_path / name, text)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", write(tmp_path / "membership", membership))
    assert cores.thread_count(2) == 4


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HOROVOD_LOCAL_SIZE", "4"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "4"),
        ("MPI_LOCALNRANKS", "4"),
        ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3"),
    ],
)
def test_the_launcher_tells_the_hosts_ranks_before_init(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert cores.ranks_on_this_host() == 4
