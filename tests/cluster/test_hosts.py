"""Two hosts with an sshd each, which share the code and the environment, but no data or output."""

import json
import shutil
import time

import pytest

from tests.conftest import set_up
from tests.support import machines
from tests.support.equivalence import assert_same_training, exact_flags, train_exactly
from tests.support.jobs import ROOT, SAMPLE, SCRIPTS, finish, hvdbook, started, wait_until
from tests.support.recipes import metrics

pytestmark = pytest.mark.cluster
BOTH = "-H", "alpha:1,beta:1", "--data-dir", "digits"
LINK_SECONDS = 60  # as docs/how-to/hosts.md states it


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with machines.machine("alpha", folder) as alpha, machines.machine("beta", folder) as beta:
        machines.start_ssh(folder, alpha, beta)
        for host in (alpha, beta):
            shutil.copytree(SAMPLE, host.disk / "digits")
        yield alpha, beta


@pytest.fixture
def alpha(pair):
    machines.connect(*pair)
    return pair[0]


@pytest.fixture(scope="module")
def quickest(any_framework):
    return next(iter(SCRIPTS.values()))


def doctor(alpha, framework, *flags):
    run = hvdbook("doctor", framework, "--json", *flags, **alpha.options)
    report = json.loads(run.output.splitlines()[-1])
    assert report["ok"] == (run.status == 0)
    return report, {f["name"]: f for f in report["findings"] if f["level"] == "error"}


@pytest.mark.parametrize("flags", [[], ["--mpi"]], ids=["gloo", "mpi"])
def test_after_a_cut_link_the_job_ends_and_resumes_to_the_one_host_result(
    quickest, exact_run, pair, alpha, flags
):
    name = f"cut{len(flags)}"
    share = exact_flags(2)
    words = ["run", quickest.path, *BOTH, *flags, *share, "--no-cuda", "--output-dir", name]
    with started(*words, "--epochs", 1000, **alpha.options) as process:
        log = alpha.disk / name / "metrics.jsonl"
        wait_until(lambda: (log.exists() and log.read_text()) or process.poll() is not None)
        assert pair[1].processes(quickest.path.name), finish(process).output
        pair[1].sh("ip", "link", "set", "eth0", "down")
        cut = time.monotonic()
        run = finish(process, LINK_SECONDS)
    assert run.status != 0, run.output
    left = LINK_SECONDS - (time.monotonic() - cut)
    wait_until(lambda: not any(host.processes(quickest.path.name) for host in pair), left)
    print(f"All had ended {time.monotonic() - cut:.0f} s after the cut.")

    done = len(metrics(alpha.disk / name))
    machines.connect(*pair)
    resumed = hvdbook(*words, "--epochs", done + 1, "--resume", **alpha.options).ok()
    assert "Resuming" in resumed.output and not (pair[1].disk / name).exists()
    assert_same_training(metrics(alpha.disk / name), exact_run(quickest, 2, done + 1).metrics)


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--mpi"]], ids=["gloo", "mpi"])
def test_every_api_equals_its_one_host_run(script, exact_run, alpha, flags):
    name = f"{script.path.stem}{len(flags)}"
    train_exactly(script.path, name, *BOTH, *flags, **alpha.options).ok()
    assert_same_training(metrics(alpha.disk / name), exact_run(script, 2, 1).metrics)


def test_scale_measures_ranks_on_both_hosts(quickest, pair, alpha):
    flags = "--no-cuda --epochs 2 --ranks 2 --rounds 1 --output-dir scaled"
    hvdbook("scale", quickest.path, *BOTH, *flags.split(), **alpha.options).ok()
    result = json.loads((alpha.disk / "scaled/scaling.json").read_text())
    assert [list(run["hosts"]) for run in result["runs"]] == [["alpha", "beta"]] * 2
    assert result["sizes"][0]["step"]["compute"] > 0
    assert not [
        path for host in pair for path in host.disk.rglob("checkpoint.*") if "scaled" in path.parts
    ]


def test_the_doctor_sees_both_hosts_and_the_data_that_one_lacks(any_framework, alpha, controller):
    shutil.copytree(SAMPLE, alpha.disk / "mine", dirs_exist_ok=True)
    flags = ["--mpi"] * (controller == "mpi")
    report, errors = doctor(alpha, any_framework, *BOTH, "--data-dir", "mine", *flags)
    placement = [(rank["host"], rank["rank"], rank["local_rank"]) for rank in report["ranks"]]
    assert placement == [("alpha", 0, 0), ("beta", 1, 0)]
    assert report["using"]["controller"].lower() == controller
    assert list(errors) == ["data-missing"] and "rank 1 on beta" in errors["data-missing"]["cause"]


def test_the_doctor_names_each_host_that_ssh_cannot_reach(any_framework, pair, alpha):
    config = alpha.folder / "ssh_config"
    config.write_text((before := config.read_text()) + "\nHost beta myself\nUser nobody")
    try:
        report, _ = doctor(alpha, any_framework, "-H", "alpha:1,beta:1,gamma:1,myself:1")
    finally:
        config.write_text(before)
    assert [found["name"] for found in report["findings"]] == ["ssh"] * 3
    beta, gamma, myself = report["findings"]
    assert "beta" in beta["cause"] and "Permission denied" in beta["cause"]
    assert "gamma" in gamma["cause"] and "use localhost" in myself["cure"]


def test_the_doctor_misses_the_environment_on_a_host(any_framework, pair, alpha):
    home = hvdbook("exec", any_framework, "--", "printenv", "VIRTUAL_ENV").ok().output.strip()
    pair[1].sh("mount", "-t", "tmpfs", "none", home)
    try:
        _, errors = doctor(alpha, any_framework, *BOTH)
    finally:
        pair[1].sh("umount", home)
    assert "does not run on beta" in errors["environment-missing"]["cause"]


def test_the_doctor_misses_the_project_on_a_host(any_framework, pair, alpha):
    pair[1].sh("mount", "-t", "tmpfs", "none", ROOT / "hvdbook")
    try:
        _, errors = doctor(alpha, any_framework, *BOTH)
    finally:
        pair[1].sh("umount", ROOT / "hvdbook")
    assert errors["path-missing"]["cause"].startswith(f"beta has no {ROOT}/hvdbook/")


@pytest.mark.parametrize("flags", [[], ["--mpi"]], ids=["gloo", "mpi"])
def test_unequal_interface_names_are_found_and_the_fix_works(any_framework, pair, flags):
    machines.connect(*pair, names=("eth0", "ens5"))
    _, errors = doctor(pair[0], any_framework, *BOTH, *flags)
    assert "eth0 on alpha, ens5 on beta" in errors["interfaces-differ"]["cause"]
    fix = errors["interfaces-differ"]["cure"].split()[-2:]
    report, errors = doctor(pair[0], any_framework, *BOTH, *flags, *fix)
    assert len(report["ranks"]) == 2 and not errors, errors


def test_the_ranks_meet_on_the_chosen_interface_whatever_their_hosts_are_called(
    quickest, pair, alpha
):
    """Debian resolves a machine's own name to 127.0.1.1, as it does `myself` here."""
    hosts = f"{machines.ADDRESSES['alpha']}:1,{machines.ADDRESSES['beta']}:1"
    flags = ["-H", hosts, "--network-interface", "eth0", "--data-dir", "digits", "--epochs", 1]
    pair[1].sh("hostname", "myself")
    alpha.sh("hostname", "localhost")
    try:
        run = hvdbook("run", quickest.path, *flags, "--no-cuda", **alpha.options).ok()
    finally:
        for host in pair:
            host.sh("hostname", host.name)
    assert run.lines(0)[-1] == "All ranks ended with the same weights."


def test_the_switch_to_keras_2_reaches_the_other_host(alpha):
    set_up("tensorflow")
    code = "import horovod.keras as hvd\nprint(hvd.callbacks.keras.Model.__module__)"
    options = {**alpha.options, "env": {**alpha.options.get("env", {}), "TF_USE_LEGACY_KERAS": 1}}
    launch = "horovodrun", "-np", 2, "--gloo", "-H", "alpha:1,beta:1", "python", "-c", code
    run = hvdbook("exec", "tensorflow", "--", *launch, **options).ok()
    assert run.lines(1)[-1].startswith("tf_keras.")
