"""Set-up's faults and their fixes. The real code runs, in a copy whose `tools` has no packages."""

import errno
import os
import platform
import re
import shutil
import signal
import sys

import pytest

from hvdbook.envs import changes, extras, install, machine, specs, steps
from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FRAMEWORKS, SPECS
from hvdbook.errors import UserError
from tests.support.jobs import (
    alive,
    copy_project,
    family,
    finish,
    hvdbook,
    started,
    wait_until,
    write,
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    return tmp_path / "home"


@pytest.fixture
def clone(tmp_path, home):
    root = copy_project(tmp_path / "clone")
    write(root / "hvdbook/envs/pins/tools.in", "pip\n")
    return root


def program(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return path


def test_an_environment_is_fully_pinned(framework):
    freeze = ["pip", "freeze", "--all", "--exclude", "pip", "--exclude", "horovod"]
    held = hvdbook("exec", framework, "--", *freeze).ok().output.replace("+cpu", "")
    held = held.lower().replace("_", "-").split()
    files = [FRAMEWORKS[framework].pins]
    if framework in extras.FOR_FRAMEWORKS:  # another test, or the user, may have added some
        files += [extra.pins for extra in extras.EXTRAS.values()]
    lines = [line for file in files for line in file.read_text().splitlines()]
    pins = [line.partition(";")[0] for line in lines]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", pin) for pin in pins)
    assert len(held) > 15 and set(held) <= set(pins)


def test_two_at_once_build_once_and_a_third_builds_nothing(clone, home):
    with started("setup", "tools", root=clone) as a, started("setup", "tools", root=clone) as b:
        output = finish(a).ok().output + finish(b).ok().output
    assert (output.count("Setting up"), output.count("Waiting for another")) == (1, 1)
    assert "[1/2] install" in output and "[2/2]" in output
    (path,) = home.glob("tools-*")
    assert hvdbook("setup", "tools", root=clone).output == f"tools is ready: {path}\n"

    (path / "stray").touch()
    assert "Setting up" in hvdbook("setup", "tools", "--force", root=clone).ok().output
    assert (path / "ready").exists() and not (path / "stray").exists()


def interrupt_a_set_up(clone, home, signum):
    with started("setup", "tools", root=clone) as process:
        wait_until(lambda: any(home.glob("tools-*/bin/python")))
        processes = family(process)
        process.send_signal(signum)
        assert process.wait(60) == -signum
    wait_until(lambda: not alive(processes))


def test_an_interrupted_set_up_does_not_count(clone, home):
    interrupt_a_set_up(clone, home, signal.SIGTERM)
    assert not any(home.glob("tools-*"))

    interrupt_a_set_up(clone, home, signal.SIGKILL)
    assert any(home.glob("tools-*")) and not any(home.glob("tools-*/ready"))
    assert "Setting up" in hvdbook("exec", "tools", "pip", "--version", root=clone).ok().output


def test_an_edit_during_a_set_up_is_not_taken_for_part_of_it(clone, home):
    with started("setup", "tools", root=clone) as process:
        wait_until(lambda: any(home.glob("tools-*/bin/python")))
        write(clone / "hvdbook/envs/pins/tools.in", "pip  # edited\n")
        finish(process).fails_with("edited during set-up")
    assert not any(home.glob("tools-*"))


def test_a_failed_step_gives_cause_fix_and_log(clone, home):
    write(clone / "hvdbook/envs/pins/tools.in", "./no-such-package\n")
    run = hvdbook("setup", "tools", root=clone)
    run.fails_with("install the pinned packages", "no-such-package", f"Log: {home}/tools.log")
    assert len(run.output.splitlines()) < 8 and not any(home.glob("tools-*"))
    assert "ERROR" in (home / "tools.log").read_text()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"CXX": "no-such-c++"}, "no C++ compiler: `no-such-c++` was not found"),
        ({"CC": "no-such-cc"}, "no C compiler"),
        ({"CXX": "false"}, "needs a compiler for C++20"),
    ],
)
def test_no_compiler(home, env, message):
    run = hvdbook("setup", "pytorch", env=env)
    run.fails_with(message, "apt install g++ make", f"Log: {home}/pytorch.log")
    assert not any(home.glob("pytorch-*"))


def test_too_little_disk_is_refused_at_once(home, monkeypatch):
    usage = shutil.disk_usage(home.parent)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match=r"(?s)needs 9 GB.* 1.0 GB free.*HVDBOOK_HOME.*pytorch.log"):
        install.ensure(FRAMEWORKS["pytorch"])


def test_a_disk_that_fills_midway(clone, home):
    run = hvdbook("setup", "tools", root=clone, env={"PIP_REPORT": "/dev/full"})
    run.fails_with(os.strerror(errno.ENOSPC), "The disk is full", "HVDBOOK_HOME", "tools.log")
    assert not any(home.glob("tools-*"))


def test_a_compiler_that_is_newer_than_the_systems_library_gets_its_fix(tmp_path):
    output = "NotFoundError: libstdc++.so.6: version `GLIBCXX_3.4.32' not found (required by x.so)"
    assert "export LD_PRELOAD" in steps.explain(steps.Step("test", [], "other"), output, tmp_path)


@pytest.mark.parametrize("name", ["a file/home", "file/home"])
def test_an_unusable_home(tmp_path, name):
    (tmp_path / "file").touch()
    hvdbook("setup", "mxnet", env={"HVDBOOK_HOME": tmp_path / name}).fails_with("HVDBOOK_HOME")


@pytest.mark.parametrize(
    ("fact", "value"),
    [
        ("system", "Darwin"),
        ("system", "Windows"),
        ("machine", "aarch64"),
        ("libc_ver", ("", "")),
        ("libc_ver", ("glibc", "2.17")),
    ],
)
def test_an_unsupported_platform(home, monkeypatch, fact, value):
    monkeypatch.setattr(platform, fact, lambda: value)
    with pytest.raises(UserError, match="Use the Dockerfile"):
        install.ensure(FRAMEWORKS["pytorch"])


def test_a_suitable_python_is_looked_for(tmp_path, monkeypatch):
    facts = '"path": "/new", "version": "3.99", "cpython": true, "venv": true, "headers": true'
    real, spec = sys.executable, FRAMEWORKS["tensorflow"]
    monkeypatch.setattr(sys, "executable", str(program(tmp_path / "new", f"echo '{{{facts}}}'")))
    for variable in ("PATH", "HOME", "PYENV_ROOT"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("HVDBOOK_PYTHON", raising=False)
    program(tmp_path / "python3.11", "exit 127")  # as pyenv's shim for a version not selected
    with pytest.raises(
        UserError, match=r"3.11 to 3.14, but /new is Python 3.99.*uv python install 3.11"
    ):
        machine.find_python(spec)

    program(tmp_path / "versions/3.12.0/bin/python3.12", f'exec {real} "$@"')
    assert machine.find_python(spec).path == os.path.realpath(real)


@pytest.mark.parametrize(("lack", "fix"), [("venv", "3.11-venv"), ("headers", "3.11-dev")])
def test_a_python_that_lacks_a_part(lack, fix):
    parts = {"cpython": True, "venv": True, "headers": True, lack: False}
    assert fix in machine.Python("python", "3.11", **parts).flaw(FRAMEWORKS["pytorch"])


@pytest.mark.skipif(os.path.exists("/usr/include/mpi.h"), reason="the headers are everywhere")
def test_mpi_counts_only_with_its_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("HOROVOD_WITHOUT_MPI", raising=False)
    assert machine.find_mpi() is None
    program(tmp_path / "mpirun", "")
    program(tmp_path / "mpicxx", f"echo g++ -I{tmp_path} -lmpi")
    assert machine.find_mpi() is None
    (tmp_path / "mpi.h").touch()
    assert machine.find_mpi() == f"g++ -I{tmp_path} -lmpi"


def test_whatever_goes_into_an_environment_changes_its_name(clone, monkeypatch):
    monkeypatch.setattr(specs, "PINS", clone / "hvdbook/envs/pins")
    monkeypatch.setattr(changes, "PATCHES", clone / "hvdbook/engine/patches")
    spec, python = SPECS["pytorch"], machine.Python("/a", "3.11", True, True, True)
    other = machine.Python("/a", "3.12", True, True, True)
    names = [Environment(spec, *how).path for how in ((other, None), (python, "g++ -lmpi"))]
    pins = "envs/pins/pytorch.txt", "envs/pins/horovod.txt"
    for changed in (*pins, "engine/patches/02-cmake-4.patch"):
        names.append(Environment(spec, python, None).path)
        assert names[-1] == Environment(spec, python, None).path
        write(clone / "hvdbook" / changed, "changed")
    assert len({*names, Environment(spec, python, None).path}) == 6
