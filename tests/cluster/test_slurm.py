"""A real Slurm, with a munge of its own, on a host made of namespaces."""

import json
import os
import shlex
import sys

import pytest

from tests.support import machines
from tests.support.equivalence import assert_same_training, exact_flags
from tests.support.jobs import ROOT, hvdbook, wait_until, write
from tests.support.recipes import metrics

pytestmark = pytest.mark.cluster
# The two GPUs are for Slurm to count and hand out. The scripts find none, and use the CPU.
SETTINGS = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
GresTypes=gpu
NodeName=alpha CPUs=2 Gres=gpu:2
PartitionName=all Nodes=alpha Default=YES
"""


@pytest.fixture(scope="module")
def node(skeleton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with machines.machine("alpha", folder) as node:
        write(folder / "etc/slurm.conf", SETTINGS.format(folder=folder))
        write(folder / "etc/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        write(folder / "etc/gres.conf", "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        write(folder / "munge.key", os.urandom(64).hex()).chmod(0o600)
        node.sh("mount", "--bind", folder / "etc", "/etc/slurm")
        # The daemons listen on the address of their host name.
        node.sh("sh", "-c", "ip link add eth0 type veth && ip address add 10.77.0.1/24 dev eth0")
        node.sh("sh", "-c", "ip link set eth0 up && mkdir /run/slurmctld /run/slurmd")
        files = [f"--{kind}-file=/run/munge.{kind}" for kind in ("pid", "log", "seed")]
        key = f"--key-file={folder}/munge.key"
        node.sh("/usr/sbin/munged", "--force", "--socket=/run/munge.socket", key, *files)
        node.sh("sh", "-c", "/usr/sbin/slurmctld && /usr/sbin/slurmd")
        wait_until(lambda: node.sh("sinfo", "-h", "-o", "%t") == "idle\n", 60)
        yield node


def inside(node, *words):
    return hvdbook("exec", "pytorch", "--", *words, **node.options)


def submit(node, kind, *flags, options=()):
    """As a user would: with the line that `new` prints."""
    made = hvdbook(
        "new", "pytorch_mnist", f"my {os.urandom(2).hex()}", "--slurm", kind, **node.options
    )
    words = shlex.split(made.ok().output.splitlines()[-1])[6:]
    assert words[0] == "sbatch"
    return (
        inside(node, "sbatch", "--parsable", *options, *words[1:], *exact_flags(2), *flags)
        .ok()
        .output.strip()
    )


def state(node, job, field="JobState"):
    return node.sh("scontrol", "show", "job", job).partition(f" {field}=")[2].split()[0]


def outcome(node, job):
    wait_until(lambda: state(node, job) in ("COMPLETED", "FAILED"), 240)
    return state(node, job), (node.disk / f"slurm-{job}.out").read_text()


def test_the_cpu_script_trains_on_two_ranks_and_resumes_when_requeued(skeleton, exact_run, node):
    job = submit(node, "cpu", "--epochs", 4)
    log = node.disk / f"runs/slurm-{job}/metrics.jsonl"
    wait_until(lambda: (log.exists() and log.read_text()) or state(node, job) == "FAILED")
    # The last epoch must not be over before the signal has come.
    ranks = [p for p in node.processes("pytorch_mnist.py") if p.cmdline()[0].endswith("python")]
    assert len(ranks) == 2
    ranks[1].suspend()
    node.sh("scancel", "--batch", "--signal=USR1", job)  # what Slurm sends before the time limit
    ended, output = outcome(node, job)
    assert (ended, state(node, job, "Restarts")) == ("COMPLETED", "1"), output
    assert "starting afresh" in output and "Resuming from" in output
    assert [line["world_size"] for line in metrics(log.parent)] == [2] * 4
    assert_same_training(metrics(log.parent), exact_run(skeleton, 2, 4).metrics)


SAVES_WHEN_STOPPED_ONCE = """
import os, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[-1])
folder.mkdir(exist_ok=True)
restarts = os.getenv("SLURM_RESTART_COUNT", "0")
if restarts == "0":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / "checkpoint.pt").touch()))
(folder / f"started-{restarts}").touch()
time.sleep(1000)
"""


@pytest.mark.parametrize("kind", ["cpu", pytest.param("gpu", marks=pytest.mark.full)])
def test_requeues_end_when_a_whole_allocation_has_saved_nothing(node, kind):
    script = write(node.disk / "slow.py", SAVES_WHEN_STOPPED_ONCE).name
    one_task = ["--nodes=1", "--ntasks-per-node=1", "--ntasks=1", "--cpus-per-task=1"]
    batch = [*one_task, "--gpus-per-node=1", ROOT / f"examples/slurm/{kind}.sbatch"]
    submitted = inside(node, "sbatch", "--parsable", *batch, script, "--output-dir", kind)
    job = submitted.ok().output.strip()
    for restarts in (0, 1):
        wait_until((node.disk / f"{kind}/started-{restarts}").exists)
        node.sh("scancel", "--batch", "--signal=USR1", job)
    ended, output = outcome(node, job)
    assert (ended, state(node, job, "Restarts")) == ("FAILED", "2"), output
    assert f"saved no checkpoint in {kind}. Raise --time" in output


@pytest.mark.full
def test_the_gpu_script_is_accepted_and_runs(skeleton, exact_run, node):
    options = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=2", "--cpus-per-task=1"]
    ended, output = outcome(node, job := submit(node, "gpu", "--epochs", 1, options=options))
    assert ended == "COMPLETED" and "Using the CPU" in output, output
    ours = metrics(node.disk / f"runs/slurm-{job}")
    assert_same_training(ours, exact_run(skeleton, 2, 1).metrics)


@pytest.mark.full
def test_a_script_that_fails_makes_the_job_fail(node):
    ended, output = outcome(node, submit(node, "cpu", "--data-dir", "nowhere"))
    assert ended == "FAILED" and "No train-images" in output


def test_a_launch_that_leaves_each_task_alone_is_refused(skeleton, node):
    srun = ["env", "HOROVOD_CONTROLLER=gloo", "HOROVOD_CPU_OPERATIONS=gloo", "srun", "--mpi=none"]
    run = inside(node, *srun, "-n", 2, "python", skeleton.path, "--no-cuda")
    run.fails_with("2 processes were started, but Horovod sees 1")


@pytest.mark.full
def test_under_mpi_such_a_launch_fails_too(skeleton, node):
    run = inside(node, "srun", "--mpi=none", "-n", 2, "python", skeleton.path, "--no-cuda")
    assert run.status != 0 and "error occurred in MPI_Init" in run.output


def test_the_probe_runs_under_srun(node, probe):
    run = inside(node, "srun", "--mpi=pmix", "-n", 2, "python", probe, "pytorch", "--json").ok()
    report = json.loads(run.output.splitlines()[-1])
    assert [(rank["rank"], rank["local_rank"]) for rank in report["ranks"]] == [(0, 0), (1, 1)]
    assert report["using"] == {"controller": "MPI", "allreduce": "MPI"}


def test_the_smoke_test_of_a_set_up_passes_in_an_allocation_of_one_task(node, tmp_path):
    code = "from hvdbook.envs import install, plans, specs, steps\n"
    code += "ours = install.ensure(specs.FRAMEWORKS['pytorch'])\n"
    code += f"scratch = install.Path({str(tmp_path)!r})\n"
    code += "progress = steps.Progress(1, (scratch / 'log').open('w'))\n"
    code += "variables = install.clean_variables(ours, scratch)\n"
    code += "progress.run([plans.smoke_test_step(ours)], scratch, variables)"
    inside(node, "srun", "--ntasks=1", sys.executable, "-c", code).ok()
    assert (tmp_path / "log").read_text().count("1 + 2 = 3") == 4, "two ranks, under Gloo and MPI"
