"""Which launcher a script gets, and with which flags."""

import shlex
import subprocess
import textwrap

import psutil
import pytest

from hvdbook.content import catalog
from hvdbook.content.source import Source
from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.errors import UserError
from hvdbook.launch import elastic, launcher
from tests.support.jobs import family, finish, hvdbook, started, wait_until, write

ELASTIC = "import horovod.torch as hvd\n@hvd.elastic.run\ndef train(state): pass"
DDP = "import torch.distributed as dist\ndist.init_process_group('gloo')"
WAITS = """
import os, time
open(f"ready-{dist.get_rank()}", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
"""
RAY = "import horovod.torch\nfrom horovod.ray import RayExecutor\nRayExecutor(settings)"
SPARK = "import horovod.spark, torch\nhorovod.spark.run(train)"


def line(text, folder, ranks=2, arguments=(), **options):
    script = catalog.find_script(str(write(folder / "mine.py", text)))
    job = launcher.Job(script, arguments, ranks, **options)
    return shlex.join(launcher.whole_command(job, Environment.locate(FRAMEWORKS["pytorch"])))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (ELASTIC, {"ranks": 3}, "--max-np 3 -H localhost:1,127.0.0.1:1,127.0.0.01:1 --network"),
        (
            ELASTIC,
            {"hosts": "a:2,b:2", "min_ranks": 2},
            "--min-np 2 --max-np 2 -H a:2,b:2 --disable",
        ),
        (ELASTIC, {"ranks": 1}, "horovodrun -np 1 --gloo"),
        (ELASTIC, {"hosts": "localhost:2"}, "horovodrun -np 2 -H localhost:2 --gloo"),
        (ELASTIC, {"mpi": True}, "horovodrun -np 2 --mpi"),
        ("import horovod.torch  # no hvd.elastic.run", {}, "horovodrun -np 2 --gloo"),
        (DDP, {"ranks": 3}, "torchrun.py --nproc-per-node=3"),
        ('"""No hvd.elastic.run."""\nimport horovod.torch', {}, "horovodrun -np 2 --gloo"),
        (DDP + "\nchoices = ['gloo', 'mpi']", {}, "torchrun"),
        (DDP.replace("gloo", "mpi"), {"mpi": True}, "horovodrun -np 2 --mpi"),
        (DDP + "\nimport horovod.torch", {}, "horovodrun -np 2 --gloo"),
        ("import torch\nprint('no init_process_group(), please')", {}, "horovodrun -np 2 --gloo"),
        ("import torch\nprint('@hvd.elastic.run')", {}, "horovodrun -np 2 --gloo"),
        (DDP + "\nprint('Ported from\\nimport horovod.torch')", {}, "torchrun"),
        ("from torch.distributed import init_process_group as join\njoin()", {}, "torchrun"),
        (DDP + "\ndef newer[T](value: T): pass", {}, "torchrun"),
        ("type Newer = int\nprint('%d'\n  % 1)\n" + DDP, {}, "torchrun"),
        (DDP.replace("'gloo'", 'init_method=f"tcp://{os.environ["HOST"]}"'), {}, "torchrun"),
        (DDP + '\nrank = f"{os.environ["PMI_RANK"]}"', {}, "horovodrun -np 2 --gloo"),
        ("import torch\ntype A = int\nif a: pass\nelse: init_process_group()", {}, "torchrun"),
        ("from horovod.torch.elastic import run\n@run\ndef train(): pass", {}, "--max-np 2"),
        (DDP, {"launcher": "horovodrun"}, "horovodrun -np 2 --gloo"),
        (RAY, {"launcher": "horovodrun"}, "horovodrun -np 2 --gloo"),
        (
            f"import torch\nif on_ray:\n{textwrap.indent(RAY, '    ')}",
            {},
            "horovodrun -np 2 --gloo",
        ),
        ("import torch, helpers\nhelpers.join()", {"launcher": "torchrun"}, "torchrun"),
        (DDP + "\nos.environ['OMPI_COMM_WORLD_RANK']", {"mpi": True}, "horovodrun -np 2 --mpi"),
    ],
)
def test_the_script_decides_the_launcher(text, options, expected, tmp_path):
    assert expected in line(text, tmp_path, **options)


@pytest.mark.parametrize(
    ("text", "options"), [(RAY, {}), (SPARK, {}), ("import torch", {"launcher": "python"})]
)
def test_a_script_that_starts_its_own_ranks_is_given_to_python(text, options, tmp_path):
    command = line(text, tmp_path, **options)
    assert "horovodrun" not in command and command.endswith(f"python -- {tmp_path}/mine.py")
    text += "\nparser.add_argument('--num-proc')"
    assert line(text, tmp_path, ranks=3, **options).endswith("mine.py --num-proc 3")


@pytest.mark.parametrize(
    ("code", "asks"),
    [
        ("if 'HOROVOD_RANK' in os.environ: train()", True),
        ("print(os.environ['HOROVOD_RANK'])", False),
    ],
)
def test_a_driver_is_no_rank_just_because_its_workers_read_theirs(code, asks, tmp_path):
    path = write(tmp_path / "mine.py", f"{RAY}\n{code}")
    assert catalog.find_script(str(path)).asks_if_it_is_a_rank == asks


@pytest.mark.parametrize("options", [{"hosts": "a:2"}, {"mpi": True}, {"min_ranks": 1}])
def test_and_horovodruns_flags_are_refused_for_it(options, tmp_path):
    with pytest.raises(UserError, match="starts its own ranks"):
        line(RAY, tmp_path, **options)


@pytest.mark.parametrize(
    "cell",
    ["%time result = horovod.run(f)", "result = %time horovod.run(f)", "!ls (\nhorovod.run(f)"],
)
def test_a_magic_hides_no_call(cell):
    assert Source(cell).calls_to("horovod.run")


def test_a_script_is_read_in_the_encoding_that_it_declares(tmp_path):
    path = tmp_path / "mine.py"
    path.write_bytes(f"# coding: latin-1\ngröße = 1\n{DDP}".encode("latin-1"))
    assert catalog.find_script(str(path)).uses_torchrun


@pytest.mark.parametrize("text", [ELASTIC, DDP])
def test_ranks_that_cannot_tell_their_share_of_the_cores_are_told(text, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert line(text, tmp_path, ranks=3).startswith("env OMP_NUM_THREADS=4 ")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert "OMP_NUM_THREADS" not in line(text, tmp_path)


@pytest.mark.parametrize("text", ["import horovod.torch", DDP])
def test_local_ranks_on_the_cpu_get_the_batch_policy(text, tmp_path, monkeypatch):
    assert "chrt --batch 0 /" in line(text, tmp_path, arguments=["--no-cuda"])
    assert "chrt" not in line(text, tmp_path, **{} if text == DDP else {"hosts": "a:2"})
    write(tmp_path / "bin/chrt", "#!/bin/sh\nexit 1").chmod(0o755)  # as in some sandboxes
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    assert "chrt" not in line(text, tmp_path, arguments=["--no-cuda"])


@pytest.mark.parametrize(
    "text", ["a:1\nb-2.c:4", "\ufeffa:1\r\n\r\nb-2.c:4\r\n", "# d:8\n  a:1, b-2.c:4  # é\n"]
)
def test_a_file_of_hosts_reads_the_same_at_the_start_and_later(text, tmp_path):
    path = write(tmp_path / "it's $a file", text)
    assert elastic.read_hosts(path, 5) == {"a": 1, "b-2.c": 4}
    command = elastic.discovery_command(path)
    assert subprocess.check_output(command, shell=True, text=True) == "a:1\nb-2.c:4\n"


@pytest.mark.parametrize("text", ["", "a slots=2", "a:1", "a:2\nb;id:2", "a:1\na:1"])
def test_an_unfit_file_of_hosts_is_named(text, tmp_path):
    with pytest.raises(UserError, match="my-hosts"):
        elastic.read_hosts(write(tmp_path / "my-hosts", text), 2)


def test_an_elastic_job_whose_workers_all_fail_ends_with_their_status(any_framework, tmp_path):
    path = write(tmp_path / "fails.py", "raise SystemExit(7)")
    run = hvdbook("run", path, "--framework", any_framework, "--min-np", 1, timeout=60)
    assert run.fails_with().status == 7


def test_the_flag_overrules_what_the_script_seems_to_need(pytorch, tmp_path):
    code = f"import os\nif False:\n{textwrap.indent(DDP, '    ')}\nprint(os.getenv('HOROVOD_SIZE'))"
    run = hvdbook("run", write(tmp_path / "mine.py", code), "--launch-with", "horovodrun").ok()
    assert run.lines(0) == run.lines(1) == ["2"]


def test_a_ddp_job_listens_on_loopback_only(pytorch, tmp_path):
    with started("run", write(tmp_path / "mine.py", DDP + WAITS), cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2 or process.poll() is not None)
        sockets = [socket for member in family(process) for socket in member.net_connections()]
        (tmp_path / "go").touch()
        finish(process).ok()
    listeners = [socket for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert {socket.laddr.ip for socket in listeners} == {"127.0.0.1"}


def test_workers_that_may_become_more_get_one_thread_each(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    file = write(tmp_path / "hosts", "localhost:1")
    assert line(ELASTIC, tmp_path, ranks=1, hosts_file=file).startswith("env OMP_NUM_THREADS=1 ")
