"""What each patch to Horovod is for.

test_run.py covers exit-status and signals-reach-mpirun, test_endings.py the other ways in which
a job stops, and test_builds.py the compile fixes. test_api.py covers those that change what a
script computes, test_privacy.py those that keep other users out, and test_shared_memory.py those
for the allreduce and for process sets across hosts. test_elastic_hosts.py covers an elastic job's
order of hosts and its wait for them.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from hvdbook.envs import install
from hvdbook.envs.changes import patches
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.cxx import compiled
from tests.support.jobs import ROOT, family, finish, hvdbook, started, wait_until, write

WAIT = """
import os, time
open(f"ready{os.environ['HOROVOD_RANK']}", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
"""
NOTIFICATIONS = """
from horovod.common.elastic import notification_manager
notification_manager.init()
"""


def init(framework):
    return f"import horovod.{FRAMEWORKS[framework].module} as hvd\nhvd.init()\n"


def sockets_of(framework, command, folder, **options):
    """The addresses of the job's sockets, by their state, while its two ranks wait."""
    with started("exec", framework, "--", *command, cwd=folder, **options) as process:
        wait_until(lambda: len(list(folder.glob("ready*"))) == 2 or process.poll() is not None)
        assert process.poll() is None, finish(process).output
        launcher = family(process)[0].parent()
        sockets = [s for p in [launcher, *family(process)] for s in p.net_connections()]
        (folder / "go").touch()
        finish(process).ok()
    return {a.status: [b.laddr.ip for b in sockets if b.status == a.status] for a in sockets}


@pytest.mark.parametrize("patch", patches(), ids=lambda path: path.stem)
def test_a_patch_gives_its_reason_and_is_documented(patch):
    assert len(patch.read_text().partition("--- a/")[0].split()) > 10
    assert f"`{patch.stem[3:]}`" in (ROOT / "docs/reference/stock-horovod.md").read_text()


def test_a_skipped_collective_names_the_missing_rank(any_framework, tmp_path):
    code = "import time\ntime.sleep(600) if hvd.rank() else hvd.allgather_object(1, name='skipped')"
    path = write(tmp_path / "stall.py", init(any_framework) + code)
    run = hvdbook("run", path, env={"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 2}, timeout=120)
    assert run.status != 0
    assert re.search(r"Missing ranks:\n.*:1!: \[.*skipped", run.output), run.output


def late(framework, seconds):
    return f"import os, time\ntime.sleep({seconds} * (os.environ['HOROVOD_RANK'] == '1'))\n" + init(
        framework
    )


@pytest.mark.full
def test_the_others_wait_for_a_rank_that_reaches_init_late(any_framework, tmp_path):
    """Ranks 0 and 2 must not time out on each other meanwhile."""
    path = write(tmp_path / "late.py", late(any_framework, 35) + "print(hvd.allgather_object(1))")
    run = hvdbook("run", path, "-np", 3).ok()
    assert run.lines(2) == ["[1, 1, 1]"] and "Rank 1 has not reached hvd.init()" in run.output


def test_they_wait_only_as_long_as_they_are_told(any_framework, tmp_path):
    path = write(tmp_path / "never.py", late(any_framework, 600))
    run = hvdbook("run", path, env={"HOROVOD_GLOO_TIMEOUT_SECONDS": 2}, timeout=60)
    assert run.status != 0 and "Rank 1 has not reached hvd.init() after 2 s" in run.output


CONNECTING = """
from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
from horovod.runner.http.http_client import _ask
from horovod.runner.http.http_server import RendezvousServer
server = RendezvousServer()
port = server.start()
server.init(get_host_assignments(parse_hosts("localhost:2"), 2))
_ask("PUT", "127.0.0.1", port, "/local_localhost/0", b"an address")
for finished in ("/local_localhost/0", "/cross_0/0", "/local_localhost/1"):
    _ask("DELETE", "127.0.0.1", port, finished)
print(server._httpd.cache["local_localhost"])
"""


def test_the_store_keeps_no_address_for_a_second_init_to_find(any_framework):
    """Here rank 0 is through with its next group before rank 1 has finished the first."""
    assert hvdbook("exec", any_framework, "--", "python", "-c", CONNECTING).ok().output == "{}\n"


@pytest.mark.parametrize(("kind", "servers"), [("static", 1), ("elastic", 3), ("horovod.run", 2)])
def test_a_local_job_listens_on_loopback_only(any_framework, tmp_path, kind, servers):
    code = init(any_framework) + (NOTIFICATIONS if kind == "elastic" else "") + WAIT
    horovodrun = ["horovodrun", "-np", 2, "--gloo", "-H", "localhost:1,127.0.0.1:1"]
    call = f"import horovod; horovod.run(lambda: exec({code!r}, {{}}), num_proc=2, use_gloo=True)"
    command = {
        "static": [*horovodrun, "python", "-c", code],
        "elastic": [*horovodrun, "--min-np", 1, "--network-interface", "lo", "python", "-c", code],
        "horovod.run": ["python", "-c", call],
    }[kind]
    sockets = sockets_of(any_framework, command, tmp_path)
    assert sockets["LISTEN"] == ["127.0.0.1"] * servers
    # Gloo closes its own listeners once the ranks are connected. This shows where they were.
    assert set(sockets["ESTABLISHED"]) == {"127.0.0.1"}


def test_a_remote_rank_starts_in_our_folder_and_can_reach_us(any_framework, tmp_path):
    """To Horovod 127.0.0.2 is another host, and this ssh runs its command here, from /."""
    ssh = write(tmp_path / "bin/ssh", '#!/bin/sh\nfor last; do :; done\ncd / && sh -c "$last"\n')
    ssh.chmod(0o755)
    (folder := tmp_path / "my run; $HOME").mkdir()
    command = ["horovodrun", "-np", 2, "--gloo", "-H", "localhost:1,127.0.0.2:1", "--disable-cache"]
    code = f"import os; assert os.getcwd() == {str(folder)!r}\n{WAIT}"
    command += ["--network-interface", "lo", "python", "-c", code]
    env = {"PATH": f"{ssh.parent}:{os.environ['PATH']}"}
    assert sockets_of(any_framework, command, folder, env=env)["LISTEN"] == ["0.0.0.0"]


@pytest.mark.cluster
def test_ranks_get_their_sigterm_where_sh_is_bash(any_framework, tmp_path):
    code = "import signal; signal.signal(15, lambda *_: exit(print('time to save', flush=True)))"
    path = write(tmp_path / "saves.py", code + WAIT)
    swap = 'mount --bind /bin/bash /bin/sh && exec "$@"'  # for this job alone
    command = ["unshare", "-rm", "bash", "-c", swap, "-", sys.executable, "-m", "hvdbook"]
    with started("run", path, "--framework", any_framework, command=command, cwd=tmp_path) as job:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2 or job.poll() is not None)
        job.terminate()
        run = finish(job)
    assert run.output.count("time to save") == 2, run.output


def test_the_launcher_imports_no_framework(framework, controller):
    command = ["horovodrun", "-np", 2, f"--{controller}", "true"]
    run = hvdbook("exec", framework, "--", "env", "PYTHONPROFILEIMPORTTIME=1", *command).ok()
    imported = set(re.findall(r"import time:.*\| +(\w+)", run.output))
    assert "horovod" in imported and not imported & {FRAMEWORKS[framework].module, "setuptools"}


def test_the_build_has_no_debug_information(framework):
    (library,) = install.ensure(FRAMEWORKS[framework]).path.glob("lib/*/*/horovod/*/mpi_lib*.so")
    assert b".debug_info" not in library.read_bytes()


def test_a_cuda_wheel_of_pytorch_gets_a_cpu_build(pytorch):
    code = "import horovod.torch as hvd; print(hvd.cuda_built())"
    assert hvdbook("exec", "pytorch", "--", "python", "-c", code).ok().output == "False\n"


def test_a_broadcast_may_finish_before_it_has_been_logged(mxnet, tmp_path):
    """On one core, the background thread often runs the moment that the tensor is queued."""
    code = "import mxnet as mx\nfor _ in range(100):\n"
    code += "    [hvd.broadcast_(mx.nd.ones(3), 0, name=str(n)) for n in range(200)]\n"
    code += "    mx.nd.waitall()"
    path = write(tmp_path / "race.py", init("mxnet") + code)
    core = [min(os.sched_getaffinity(0))]
    options = {
        "env": {"HOROVOD_CYCLE_TIME": 0.05},
        "preexec_fn": lambda: os.sched_setaffinity(0, core),
    }
    hvdbook("run", path, "-np", 1, **options).ok()


WAITING = """
import json, resource, time, torch
def cost(wait):
    hvd.allreduce(torch.ones(1))
    before = resource.getrusage(resource.RUSAGE_SELF)
    wait()
    after = resource.getrusage(resource.RUSAGE_SELF)
    return after.ru_nvcsw - before.ru_nvcsw, sum(after[:2]) - sum(before[:2])
idle = cost(lambda: time.sleep(2))
late = cost(lambda: (time.sleep(2 * hvd.rank()), hvd.allreduce(torch.ones(1))))
print(json.dumps({"wakes": idle[0], "busy": late[1]}), flush=True)
"""


def test_a_waiting_rank_neither_polls_nor_spins(pytorch, tmp_path):
    """Polling would wake it 2,000 times at least, and spinning would take the whole two seconds."""
    run = hvdbook("run", write(tmp_path / "waits.py", init("pytorch") + WAITING), timeout=120).ok()
    used = json.loads(run.lines(0)[-1])
    assert used["wakes"] < 1000 and used["busy"] < 0.5


DEADLINE = """
#include "horovod/common/ops/nccl_deadline.h"
int main() {
  using namespace std::chrono_literals;
  { horovod::common::NcclDeadline met(600s); }
  std::fputs("met\\n", stderr);
  horovod::common::NcclDeadline missed(0s);
  std::this_thread::sleep_for(600s);
}
"""


@pytest.mark.more
def test_the_deadline_for_nccl_ends_only_a_process_that_misses_it(tmp_path):
    run = subprocess.run(compiled(DEADLINE, tmp_path), capture_output=True, text=True, timeout=60)
    assert run.returncode == 1 and run.stderr.startswith("met\nHorovod: NCCL cannot finish")


def test_horovod_imports_without_torchscript(pytorch):
    code = "import sys, torch; del torch.jit; sys.modules['torch.jit'] = None\n"
    code += "import horovod.torch as hvd; print(hvd.SyncBatchNorm(2).num_features)"
    assert hvdbook("exec", "pytorch", "--", "python", "-c", code).ok().output == "2\n"


AGAIN = """
hvd.shutdown()
assert not hvd.is_initialized()
hvd.init()
print(hvd.allgather_object(hvd.rank()))
"""


def test_horovod_can_be_shut_down_and_started_again(any_framework, tmp_path):
    run = hvdbook("run", write(tmp_path / "again.py", init(any_framework) + AGAIN)).ok()
    assert run.lines(1)[-1] == "[0, 1]"
