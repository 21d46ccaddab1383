"""`setup --into` and `--wheel`, and `--use-env`. test_releases.py has other releases."""

import json
import signal

import pytest

from hvdbook.envs import install
from hvdbook.envs.into.target import Target
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.environments import contents, packages, venv
from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, alive, family, hvdbook, started, wait_until, write

NO_TOOLS = {"CXX": "false", "CC": "false", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": None}


def pretend(site, name, version, *files):
    """A package as far as a listing of the environment goes."""
    write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    for file in ("__init__.py", *files):
        write(site / name / file, "")


@pytest.mark.parametrize(
    ("held", "words", "message"),
    [
        ([], "pytorch", "has no torch. Install it there first"),
        ([], "tools", "are for mxnet, pytorch, tensorflow"),
        ([("torch", "2.4.1"), ("horovod", "0.26.0")], "pytorch", "pip uninstall horovod"),
        (
            [("torch", "2.4.1"), ("mxnet", "1.9.1"), ("horovod", "0.28.1", "mxnet/mpi_lib.so")],
            "pytorch",
            "hvdbook setup pytorch mxnet --into",
        ),
        ([("torch", "2.4.1")], "pytorch", "needs a compiler for C++20"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, held, words, message):
    site = venv(tmp_path / "env")
    for package in held:
        pretend(site, *package)
    before = contents(tmp_path / "env")
    env = {"HVDBOOK_HOME": tmp_path / "home", **NO_TOOLS}
    hvdbook("setup", words, "--into", tmp_path / "env", env=env).fails_with(message)
    assert contents(tmp_path / "env") == before


def test_a_folder_that_is_no_environment(tmp_path):
    hvdbook("setup", "pytorch", "--into", tmp_path).fails_with("is not a venv or conda environment")
    hvdbook("doctor", "pytorch", "--use-env", tmp_path).fails_with("setup pytorch --into")


@pytest.mark.parametrize(("version", "is_tried"), [("2.4.0+cpu", True), ("2.40.0", False)])
def test_an_untried_release_gets_a_notice(tmp_path, version, is_tried):
    pretend(venv(tmp_path), "torch", version)
    assert (Target.at(tmp_path).notice(FRAMEWORKS["pytorch"]) is None) == is_tried


def with_pytorch(folder):
    """It borrows the packages of ours, but for Horovod and one that Horovod needs."""
    ours = install.ensure(FRAMEWORKS["pytorch"])
    site = venv(folder, ours.base.path)
    for path in ours.site_packages.iterdir():
        if not path.name.startswith(("horovod", "cloudpickle", "pip", "__pycache__")):
            (site / path.name).symlink_to(path)
    return folder


@pytest.fixture(scope="module")
def built(pytorch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("into")
    theirs = with_pytorch(folder / "my env")
    before = packages(theirs)
    words = ["setup", "pytorch", "--into", theirs, "--wheel", folder / "my wheels"]
    assert "compile Horovod" in hvdbook(*words, timeout=1200).ok().output
    return theirs, folder / "my wheels", before


@pytest.mark.full
def test_only_horovod_and_what_it_lacks_are_added(built):
    theirs, _, before = built
    assert before < packages(theirs)
    assert {name.split("-")[0] for name in packages(theirs) - before} == {"horovod", "cloudpickle"}


@pytest.mark.full
def test_run_and_doctor_use_it(built, exact_run, tmp_path):
    script = ALL_SCRIPTS["pytorch_mnist"]
    nothing_of_ours = {"HVDBOOK_HOME": tmp_path / "home"}
    run = train_exactly(script.path, tmp_path / "run", "--use-env", built[0], env=nothing_of_ours)
    assert_same_training(run.ok().metrics, exact_run(script, 1, 1).metrics)
    doctor = hvdbook("doctor", "pytorch", "--use-env", built[0], "--json", env=nothing_of_ours)
    assert json.loads(doctor.ok().output.splitlines()[-1])["ok"]
    assert not (tmp_path / "home").exists()


@pytest.mark.full
def test_so_do_scale_and_check(built, tmp_path):
    options = {"env": {"HVDBOOK_HOME": tmp_path / "home"}, "cwd": tmp_path}
    flags = ["--use-env", built[0], "--no-cuda", "--epochs", 2]
    assert (
        "Plot: " in hvdbook("scale", "pytorch_mnist", "--rounds", 1, *flags, **options).ok().output
    )
    hvdbook("check", "pytorch_minimal", *flags, **options).ok()
    assert not list(tmp_path.glob("home/pytorch*"))


@pytest.mark.full
def test_the_kept_wheel_needs_no_compiler_and_no_network(built, tmp_path):
    node = with_pytorch(tmp_path / "node")
    run = hvdbook("setup", "pytorch", "--into", node, "--wheel", built[1], env=NO_TOOLS).ok()
    assert "[4/4] test" in run.output and packages(node) == packages(built[0])


@pytest.fixture
def with_a_horovod(built, tmp_path):
    """It has a Horovod to replace, and a PyTorch that does what the test writes into it."""
    site = venv(tmp_path / "env", install.ensure(FRAMEWORKS["pytorch"]).base.path)
    pretend(site, "torch", Target.at(built[0]).packages["torch"])
    pretend(site, "horovod", "0.28.1", "theirs.py")
    write(tmp_path / "env/bin/horovodrun", "theirs")
    words = ["setup", "pytorch", "--into", tmp_path / "env", "--wheel", built[1]]
    return words, site / "torch/__init__.py"


@pytest.mark.full
def test_a_failed_smoke_test_leaves_all_as_it_was(with_a_horovod, tmp_path):
    words, torch = with_a_horovod
    write(torch, "raise ImportError('a broken PyTorch')")
    before = contents(tmp_path / "env")
    hvdbook(*words).fails_with("test a two-rank", "a broken PyTorch", "was left unchanged", "Log: ")
    assert contents(tmp_path / "env") == before


@pytest.mark.full
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_so_does_a_kill(with_a_horovod, tmp_path, signum):
    words, torch = with_a_horovod
    write(torch, f"import time; open('{tmp_path}/proving', 'w'); time.sleep(600)")
    before = contents(tmp_path / "env")
    with started(*words) as process:
        wait_until((tmp_path / "proving").exists)
        processes = family(process)
        process.send_signal(signum)
        wait_until(lambda: not alive(processes), 60)
    assert contents(tmp_path / "env") == before
