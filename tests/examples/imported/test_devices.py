"""GPUs, threads, and launches that leave each process alone."""

import os

import pytest

from tests.examples.imported.conftest import FRAMEWORK, load


@pytest.mark.parametrize(
    ("gpus", "shown", "chosen"),
    [
        pytest.param(4, ["all"] * 4, [0, 1, 2, 3], id="one a rank"),
        pytest.param(8, ["all"] * 2, [0, 1], id="some to spare"),
        pytest.param(1, ["0", "1", "2"], [0, 0, 0], id="each shown its own"),
        pytest.param(0, ["all"] * 2, [None, None], id="none"),
    ],
)
def test_gpu_choice_on_two_hosts(example, gpus, shown, chosen):
    assert [example.choose_gpu(gpus, rank) for rank in range(len(shown))] == chosen
    example.check_gpus([(host, *seat) for host in "ab" for seat in zip(shown, chosen)])


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 2), (2, 3), (4, 8)])
def test_too_few_gpus(example, gpus, ranks):
    seats = [("crowded", "all", example.choose_gpu(gpus, rank)) for rank in range(ranks)]
    with pytest.raises(SystemExit, match=r"crowded has more ranks than GPUs\. Lower -np"):
        example.check_gpus([("roomy", "all", 0), *seats])


@pytest.mark.parametrize(
    "variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
)
def test_processes_that_are_each_alone(example, monkeypatch, variable):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # a lone process inside an allocation is fine
    monkeypatch.setenv(variable, "1")
    example.check_launch(None)
    monkeypatch.setenv(variable, "4")
    with pytest.raises(SystemExit, match="4 processes were started, but Horovod sees 1"):
        example.check_launch(None)


@pytest.fixture
def host(monkeypatch):
    def describe(cores, usable):
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(usable)))
        monkeypatch.setenv("OMP_NUM_THREADS", "")

    return describe


@pytest.mark.parametrize(
    ("cores", "usable", "ranks", "threads"), [(64, 64, 8, 8), (64, 4, 8, 4), (2, 2, 3, 1)]
)
def test_threads(example, host, monkeypatch, cores, usable, ranks, threads):
    host(cores, usable)
    assert example.thread_count(ranks) == threads
    for choice in ("5", "5,2"):
        monkeypatch.setenv("OMP_NUM_THREADS", choice)
        assert example.thread_count(ranks) == 5


if FRAMEWORK == "mxnet":

    @pytest.mark.parametrize(
        ("variable", "value"),
        [
            ("HOROVOD_LOCAL_SIZE", "4"),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", "4"),
            ("MPI_LOCALNRANKS", "4"),
            ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3"),
        ],
    )
    def test_mxnet_asks_the_launcher_for_its_share(example, host, monkeypatch, variable, value):
        host(64, 64)
        monkeypatch.setenv(variable, value)
        load(example.__name__)
        assert os.environ["OMP_NUM_THREADS"] == "16"


if FRAMEWORK == "tensorflow":

    def test_an_older_keras_is_refused(example, monkeypatch):
        monkeypatch.setattr(example.keras, "__version__", "2.15.0")
        with pytest.raises(SystemExit, match="needs Keras 3"):
            load(example.__name__)
