"""Environments as users make them."""

import hashlib
import subprocess
import sys

import pytest

from hvdbook.envs import machine
from hvdbook.envs.specs import Spec
from hvdbook.errors import UserError


def python_of(version):
    try:
        return machine.find_python(Spec("a test", (version,), 0)).path
    except UserError as error:
        pytest.skip(str(error))


def venv(folder, python=sys.executable):
    """Without pip, as uv makes one. Returns its site-packages."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True, timeout=120)
    (site,) = folder.glob("lib/*/site-packages")
    return site


def install(folder, *packages):
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs", "--no-cache"]
    subprocess.run([*uv, "--python", folder / "bin/python", *packages], check=True, timeout=1800)


def packages(folder):
    return {path.name for path in folder.glob("lib/python*/site-packages/*-info")}


def contents(folder):
    """A digest of each file, and the name of all else."""
    return {
        path: path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
    }
