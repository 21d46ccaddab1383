"""Checks this machine for what a build needs, and says how to get what is missing."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from hvdbook.envs.cores import usable_cores
from hvdbook.envs.specs import Spec
from hvdbook.errors import UserError

GLIBC = (2, 28)  # the oldest that the pinned wheels load on
GET_COMPILER = (
    "Install one: `sudo apt install g++ make` (Debian, Ubuntu), `sudo dnf install gcc-c++ make` "
    "(Fedora, RHEL) or `module load gcc` (a cluster); or set CC and CXX to your compilers."
)
DESCRIBE_PYTHON = """
import importlib.util, json, os, platform, sys, sysconfig
print(json.dumps({
    "path": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "version": "%d.%d" % sys.version_info[:2] + "t" * ("t" in getattr(sys, "abiflags", "")),
    "cpython": platform.python_implementation() == "CPython",
    "venv": importlib.util.find_spec("ensurepip") is not None,
    "headers": os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
}))
"""


@dataclass(frozen=True)
class Python:
    path: str
    version: str
    cpython: bool
    venv: bool
    headers: bool

    def flaw(self, spec: Spec) -> str | None:
        """Why the environment cannot be built on this interpreter, or None if it can."""
        if not self.cpython:
            return "is not CPython"
        if self.version not in spec.pythons:
            return f"is Python {self.version}"
        if not self.venv:
            return f"lacks venv (sudo apt install python{self.version}-venv)"
        if spec.module == "torch" and not self.headers:
            return f"lacks its headers (sudo apt install python{self.version}-dev)"
        return None


def ask(command: list[str], seconds: int = 30) -> str | None:
    """A quick command's output, or None if it fails."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def managed_pythons() -> list[Path]:
    """The folders of pyenv's and uv's Pythons, and of conda's environments."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or data / "uv/python")
    folders = []
    for manager in (pyenv, uv):
        with contextlib.suppress(OSError):
            folders += sorted(manager.iterdir())
    with contextlib.suppress(OSError):
        listing = os.fsdecode((Path.home() / ".conda/environments.txt").read_bytes())
        folders += map(Path, listing.splitlines())
    return folders


def python_candidates(spec: Spec) -> Iterator[str]:
    """HVDBOOK_PYTHON alone if it is set; else this Python, then the PATH's, then the managers'."""
    if chosen := os.environ.get("HVDBOOK_PYTHON"):
        yield chosen
        return
    yield sys.executable
    folders = [*map(Path, os.get_exec_path()), *(folder / "bin" for folder in managed_pythons())]
    for version in spec.pythons:
        places = [folder / f"python{version}" for folder in folders]
        yield from (str(place) for place in places if os.access(place, os.X_OK))


def describe_python(program: str) -> Python | None:
    try:
        return Python(**json.loads(ask([program, "-I", "-c", DESCRIBE_PYTHON]) or ""))
    except ValueError:
        return None


def find_python(spec: Spec) -> Python:
    flaws = {}
    for candidate in python_candidates(spec):
        if not (python := describe_python(candidate)):
            flaws[candidate] = "does not run as Python 3"
            continue
        if not (flaw := python.flaw(spec)):
            return python
        flaws[python.path] = flaw
    first, last = spec.pythons[0], spec.pythons[-1]
    raise UserError(
        f"{spec.name} needs Python {first if first == last else f'{first} to {last}'}, but "
        + "; ".join(f"{path} {flaw}" for path, flaw in flaws.items())
        + f". Get one, without root, with `uv python install {first}` or `conda create -n "
        f"py{first} python={first}`, and try again. To choose a Python, set HVDBOOK_PYTHON."
    )


def find_mpi(search_path: str | None = None) -> str | None:
    """The compile line of the installed MPI, which tells one MPI from another."""
    launcher, wrapper = (shutil.which(name, path=search_path) for name in ("mpirun", "mpicxx"))
    if os.environ.get("HOROVOD_WITHOUT_MPI") == "1" or not (launcher and wrapper):
        return None
    line = ask([wrapper, "-show"])
    if line is None:
        return None
    # Debian's openmpi-bin has the wrapper without the headers, which are in libopenmpi-dev.
    folders = [word[2:] for word in shlex.split(line) if word.startswith("-I")]
    has_headers = any(Path(folder, "mpi.h").exists() for folder in [*folders, "/usr/include"])
    return line.strip() if has_headers else None


def check_platform() -> None:
    system, processor = platform.system(), platform.machine()
    if (system, processor) != ("Linux", "x86_64"):
        raise UserError(
            f"the environments are for Linux on x86_64, but this is {system} on {processor}. "
            "Use the Dockerfile, or WSL on Windows: see docs/how-to/install.md."
        )
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < GLIBC:
        raise UserError(
            f"the frameworks' wheels need glibc {GLIBC[0]}.{GLIBC[1]} or later, but this Linux has "
            f"{f'{libc} {version}' if libc else 'another C library'}. "
            "Use the Dockerfile: see docs/how-to/install.md."
        )


def check_compiler(spec: Spec, log: TextIO) -> None:
    """Fails early on a missing or old compiler, which the build would notice after the download."""
    cxx, cc = (
        shlex.split(os.environ.get(variable) or default)
        for variable, default in (("CXX", "c++"), ("CC", "cc"))
    )
    for job, program in (("C++ compiler", cxx[0]), ("C compiler", cc[0]), ("make", "make")):
        if not shutil.which(program):
            raise UserError(f"no {job}: `{program}` was not found. {GET_COMPILER}")
    standard = spec.cxx_standard
    source = f"#include <{'span' if standard >= 20 else 'optional'}>\nint main() {{}}\n"
    command = [*cxx, f"-std=c++{standard}", "-x", "c++", "-", "-o", os.devnull]
    if subprocess.run(command, input=source, text=True, stdout=log, stderr=log).returncode:
        raise UserError(
            f"{spec.name} needs a compiler for C++{standard}, but `{cxx[0]}` is not one. "
            + GET_COMPILER
        )


def check_disk(spec: Spec, folder: Path) -> None:
    free = shutil.disk_usage(folder).free / 1e9
    if free < spec.gigabytes:
        raise UserError(
            f"{spec.name} needs {spec.gigabytes:g} GB of disk, but {folder} has {free:.1f} GB "
            "free. Make room, or set HVDBOOK_HOME to a folder on a larger disk."
        )


def build_jobs() -> int:
    """How many compilers to run at once: one per core, but each may need 2 GB of memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(usable_cores(), memory // 2**31, 16))
