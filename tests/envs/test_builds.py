"""Whole builds, each into an empty home: other Pythons, compilers and CMakes, and failures."""

import os
import re
import shutil
import subprocess

import pytest

from hvdbook.envs import cuda
from hvdbook.envs.specs import FOR_GPUS, FRAMEWORKS
from hvdbook.errors import UserError
from tests.support.environments import python_of
from tests.support.jobs import CHOSEN, copy_project, hvdbook, train, write

pytestmark = pytest.mark.full
EXAMPLE = {"mxnet": "gluon_mnist", "pytorch": "pytorch_mnist", "tensorflow": "keras_mnist"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HOROVOD_WITHOUT_MPI", "1")  # CI builds with it
    yield tmp_path / "home"
    shutil.rmtree(tmp_path / "home", ignore_errors=True)  # gigabytes


@pytest.fixture
def new_gcc():
    """NEW_CXX names a g++ of version 15 or later, if none is on the PATH as g++-N."""
    found = filter(None, (shutil.which(f"g++-{version}") for version in range(20, 14, -1)))
    if not (cxx := os.environ.get("NEW_CXX") or next(found, None)):
        pytest.skip("no gcc 15 or later: name its g++ in NEW_CXX")
    library = subprocess.check_output([cxx, "-print-file-name=libstdc++.so.6"], text=True).strip()
    return {"CXX": cxx, "CC": cxx.replace("g++", "gcc"), "LD_PRELOAD": library}


def assert_builds_and_trains(name, tmp_path, env):
    """As a newcomer does it: `run` sets up on first use."""
    run = train(EXAMPLE[name], tmp_path / "run", env=env, timeout=1800).ok()
    assert "compile Horovod with Gloo\n" in run.output
    assert run.metrics[-1]["val_accuracy"] >= 0.95
    return (tmp_path / "home" / f"{name}.log").read_text()


@pytest.mark.parametrize("name", [name for name in CHOSEN if name != "mxnet"])
def test_python_3_12_and_a_new_gcc(name, home, new_gcc, tmp_path):
    log = assert_builds_and_trains(name, tmp_path, {"HVDBOOK_PYTHON": python_of("3.12"), **new_gcc})
    assert "python3.12" in log and new_gcc["CXX"] in log


NEWER = [(name, version) for name in CHOSEN for version in FRAMEWORKS[name].pythons[2:]]


@pytest.mark.parametrize(("name", "version"), NEWER)
def test_the_readmes_command_on_a_newer_python(name, version, home, tmp_path):
    command = [python_of(version), "-m", "hvdbook"]
    run = train(EXAMPLE[name], tmp_path / "run", command=command, timeout=1800).ok()
    assert f"on Python {version}." in run.output and run.metrics[-1]["val_accuracy"] >= 0.95


# What TensorFlow calls before it lists any GPU. Its status is 1 where all is well.
LOAD_CUDA = """
import ctypes, tensorflow as tf
library = ctypes.CDLL(tf.sysconfig.get_lib() + "/libtensorflow_framework.so.2")
status = (ctypes.c_uint64 * 1)()
result = library._ZN3tsl8internal9DsoLoader22TryDlopenCUDALibrariesEv(status)
assert 1 in (result, status[0])
"""


@pytest.mark.parametrize("name", [name for name in CHOSEN if name != "mxnet"])
def test_a_build_for_gpus_reports_nccl_and_trains(name, home, tmp_path):
    try:
        cuda.find_toolkit(FOR_GPUS[name])
    except UserError as error:
        pytest.skip(str(error))
    hvdbook("setup", name, "--gpu", timeout=3600).ok()
    assert re.search("Built with .*CUDA, NCCL", hvdbook("doctor", name, "--no-cuda").ok().output)
    if name == "tensorflow":
        hvdbook("exec", name, "--", "python", "-c", LOAD_CUDA).ok()
    run = train(EXAMPLE[name], tmp_path / "run").ok()
    assert f"/{name}-gpu-" in run.output and run.metrics[-1]["val_accuracy"] >= 0.95


@pytest.mark.skipif(not shutil.which("cmake"), reason="this machine has no CMake of its own")
def test_the_systems_cmake_and_a_new_gcc(home, new_gcc, tmp_path):
    env = {"HOROVOD_CMAKE": shutil.which("cmake"), **new_gcc}
    assert f"{env['HOROVOD_CMAKE']} --build" in assert_builds_and_trains(CHOSEN[0], tmp_path, env)


@pytest.mark.skipif("mxnet" not in CHOSEN, reason="only MXNet's build is known to need them all")
@pytest.mark.parametrize(
    ("patch", "error"),
    [
        ("01-missing-includes", "error: "),
        ("02-cmake-4", "CMake Error"),
        ("13-flatbuffers-span", "read-only member"),
    ],
)
def test_without_a_compile_fix_the_build_fails_clearly(home, new_gcc, tmp_path, patch, error):
    clone = copy_project(tmp_path / "clone")
    (clone / f"hvdbook/engine/patches/{patch}.patch").unlink()
    run = hvdbook("setup", "mxnet", root=clone, env=new_gcc, timeout=1800)
    run.fails_with("failed: compile Horovod", error, "CC and CXX", f"Log: {home}/mxnet.log")
    assert not any(home.glob("mxnet-*"))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("engine/patches/02-cmake-4.patch", "2.8.12", "2.8.11", "A patch no longer applies"),
        ("envs/pins/horovod.txt", "sha256:9", "sha256:0", "DO NOT MATCH THE HASHES"),
    ],
)
def test_a_changed_patch_or_release_is_an_error(home, tmp_path, file, old, new, message):
    clone = copy_project(tmp_path / "clone")
    write(
        clone / "hvdbook/envs/pins/mxnet.in", "-r common.in\n"
    )  # it stops before the framework counts
    write(path := clone / "hvdbook" / file, path.read_text().replace(old, new))
    hvdbook("setup", "mxnet", root=clone).fails_with(message)
