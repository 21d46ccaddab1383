"""`setup --gpu`, short of the build itself, which is in test_builds.py."""

import re

import pytest

from hvdbook.content.catalog import find_example
from hvdbook.envs import cuda, install
from hvdbook.envs.environments import Environment, gpu_choice
from hvdbook.envs.specs import FOR_GPUS, FRAMEWORKS
from hvdbook.launch import launcher
from tests.support.jobs import hvdbook, write


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HOROVOD_CUDA_HOME", raising=False)
    return tmp_path / "home"


def toolkit(folder, release):
    answers = f"echo 'release {release}, V{release}.1'; echo '#$ _HERE_=/opt/real/bin' >&2"
    write(folder / "bin/nvcc", f"#!/bin/sh\n{answers}\n").chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("names", "release", "message"),
    [
        ("pytorch", None, "needs a CUDA toolkit"),
        ("tensorflow", None, "toolkit for CUDA 12"),
        ("pytorch", "12.4", "release 12.4, but the wheels need 13"),
        ("tensorflow", "13.0", "release 13.0, but the wheels need 12"),
        ("pytorch mxnet", "13.0", "Its CUDA wheels end at CUDA 11"),
        ("tools", "13.0", "holds no framework"),
    ],
)
def test_it_fails_at_once_and_changes_nothing(home, tmp_path, names, release, message):
    env = {"CUDA_HOME": toolkit(tmp_path, release) if release else tmp_path}
    hvdbook("setup", *names.split(), "--gpu", env=env, timeout=30).fails_with(message)
    assert not [path for path in home.glob("*") if path.suffix not in (".log", ".lock")]


@pytest.mark.parametrize(
    ("name", "release", "needs"),
    [
        ("pytorch", "13.0", "driver 580 or later, and a T4 or a newer GPU, so not a V100"),
        ("tensorflow", "12.9", "driver 525 or later, and a P100 or a newer GPU"),
    ],
)
def test_the_driver_and_gpus_are_named_before_the_build(home, tmp_path, name, release, needs):
    no_packages = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}  # so that the first step fails
    env = {"CUDA_HOME": toolkit(tmp_path, release), **no_packages}
    run = hvdbook("setup", name, "--gpu", env=env, timeout=120)
    run.fails_with(needs, f"hvdbook setup {name} --gpu --into PATH")


def test_tensorflows_cudnn_still_runs_on_the_oldest_gpu_that_is_promised():
    """cuDNN 9.11 has dropped the P100 and the V100."""
    pins = FOR_GPUS["tensorflow"].pins.read_text()
    (version,) = re.findall(r"nvidia-cudnn-cu12==(\d+)\.(\d+)", pins)
    assert tuple(map(int, version)) < (9, 11)


def test_a_wrapper_leads_to_the_real_toolkit(home, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "my cuda", "13.0")))
    assert str(cuda.find_toolkit(FOR_GPUS["pytorch"])) == "/opt/real"


def test_the_choice_holds_for_every_command_until_it_is_taken_back(home):
    cpu, gpu = (Environment.locate(specs["pytorch"]) for specs in (FRAMEWORKS, FOR_GPUS))
    for environment in (cpu, gpu):
        write(environment.marker, "")
    for flags, expected in [(["--gpu"], gpu), ([], gpu), (["--cpu"], cpu), ([], cpu)]:
        assert (
            hvdbook("setup", "pytorch", *flags).ok().output
            == f"pytorch is ready: {expected.path}\n"
        )
        run = hvdbook("exec", "pytorch", "--", "printenv", "VIRTUAL_ENV")
        assert run.ok().output == f"{expected.path}\n"


def test_elastic_workers_are_not_put_on_one_gpu(home):
    write(gpu_choice("pytorch"), "")
    environment, script = Environment.locate(FRAMEWORKS["pytorch"]), find_example("pytorch_elastic")
    assert not launcher.is_elastic(launcher.Job(script, [], 2), environment)
    assert launcher.is_elastic(launcher.Job(script, ["--no-cuda"], 2), environment)


def test_a_cpu_build_is_not_swayed_by_the_users_variables(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    variables = install.build_variables(Environment.locate(FRAMEWORKS["pytorch"]), tmp_path)
    assert "HOROVOD_GPU_OPERATIONS" not in variables
