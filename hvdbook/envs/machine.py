"""What this machine offers a build, and what to do about what it lacks."""

from __future__ import annotations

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

from hvdbook.envs.specs import Spec
from hvdbook.errors import UserError

GLIBC = (2, 28)  # the oldest that the pinned wheels load on
GET_COMPILER = (
    "Install one: `sudo apt install g++ make` (Debian, Ubuntu), `sudo dnf install gcc-c++ make` "
    "(Fedora, RHEL) or `module load gcc` (a cluster); or name yours in CC and CXX."
)
DESCRIBE_PYTHON = """
import importlib.util, json, os, platform, sys, sysconfig
print(json.dumps({
    "path": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "version": "%d.%d" % sys.version_info[:2],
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

    def flaw(self, recipe: Spec) -> str | None:
        """Why this interpreter cannot carry the environment, if it cannot."""
        if not self.cpython:
            return "is not CPython"
        if self.version not in recipe.pythons:
            return f"is Python {self.version}"
        if not self.venv:
            return f"lacks venv (sudo apt install python{self.version}-venv)"
        if recipe.module == "torch" and not self.headers:
            return f"lacks its headers (sudo apt install python{self.version}-dev)"
        return None


def ask(command: list[str]) -> str | None:
    """A quick command's output, or None if it fails."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def python_candidates(recipe: Spec) -> Iterator[str]:
    """HVDBOOK_PYTHON alone if it is set; else this Python, then the PATH's, pyenv's and uv's."""
    if chosen := os.environ.get("HVDBOOK_PYTHON"):
        yield chosen
        return
    yield sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
    uv = Path.home() / ".local/share/uv/python"
    for version in recipe.pythons:
        places = [Path(folder, f"python{version}") for folder in os.get_exec_path()]
        for manager in (pyenv, uv):
            places += sorted(manager.glob(f"*/bin/python{version}"))
        yield from (str(place) for place in places if os.access(place, os.X_OK))


def find_python(recipe: Spec) -> Python:
    flaws = {}
    for candidate in python_candidates(recipe):
        try:
            python = Python(**json.loads(ask([candidate, "-I", "-c", DESCRIBE_PYTHON]) or ""))
        except ValueError:
            flaws[candidate] = "does not run as Python 3"
            continue
        if not (flaw := python.flaw(recipe)):
            return python
        flaws[python.path] = flaw
    raise UserError(
        f"{recipe.name} needs Python {' or '.join(recipe.pythons)}, but "
        + "; ".join(f"{path} {flaw}" for path, flaw in flaws.items())
        + f". Install Python {recipe.pythons[0]} (pyenv, uv and conda need no root), "
        "and put it on the PATH or name it in HVDBOOK_PYTHON."
    )


def find_mpi() -> str | None:
    """The compile line of the installed MPI, which tells one MPI from another."""
    if os.environ.get("HOROVOD_WITHOUT_MPI") == "1" or not shutil.which("mpirun"):
        return None
    line = ask(["mpicxx", "-show"])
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
            f"the environments are for Linux on x86_64, and this is {system} on {processor}. "
            "Use the Dockerfile, or WSL on Windows: see docs/install.md."
        )
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < GLIBC:
        raise UserError(
            f"the frameworks' wheels need glibc {GLIBC[0]}.{GLIBC[1]} or later, and this Linux has "
            f"{f'{libc} {version}' if libc else 'another C library'}. "
            "Use the Dockerfile: see docs/install.md."
        )


def check_compiler(recipe: Spec, log: TextIO) -> None:
    """Find out in a second what the build would find out after the download."""
    cxx, cc = (
        shlex.split(os.environ.get(variable) or default)
        for variable, default in (("CXX", "c++"), ("CC", "cc"))
    )
    for job, program in (("C++ compiler", cxx[0]), ("C compiler", cc[0]), ("make", "make")):
        if not shutil.which(program):
            raise UserError(f"no {job}: `{program}` was not found. {GET_COMPILER}")
    standard = recipe.cxx_standard
    source = f"#include <{'span' if standard >= 20 else 'optional'}>\nint main() {{}}\n"
    command = [*cxx, f"-std=c++{standard}", "-x", "c++", "-", "-o", os.devnull]
    if subprocess.run(command, input=source, text=True, stdout=log, stderr=log).returncode:
        raise UserError(
            f"{recipe.name} needs a compiler for C++{standard}, and `{cxx[0]}` is none. "
            + GET_COMPILER
        )


def check_disk(recipe: Spec, folder: Path) -> None:
    free = shutil.disk_usage(folder).free / 1e9
    if free < recipe.gigabytes:
        raise UserError(
            f"{recipe.name} needs {recipe.gigabytes:g} GB of disk, and {folder} has {free:.1f} GB "
            "free. Make room, or set HVDBOOK_HOME to a folder on a larger disk."
        )


def build_jobs() -> int:
    """Compilers to run at once: one a core, but each may take 2 GB of memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // 2**31, 16))
