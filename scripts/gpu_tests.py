"""The steps of `make test-gpu`, for a machine that has a GPU and a PyTorch, and no network.

python -m scripts.gpu_tests kit [--python-version 3.12]    where there is a network
python -m scripts.gpu_tests build                          on that machine
python -m scripts.gpu_tests run [words for pytest]
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from hvdbook.envs import install, machine
from hvdbook.envs.specs import PINS, SPECS

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "build/gpu-kit"
ENVIRONMENT = ROOT / "build/gpu"
PYTHON = ENVIRONMENT / "bin/python"
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux2014_x86_64", "manylinux2010_x86_64"]
FOR_THE_TESTS = ["pytest", "chardet"]  # the recipes that read text need the second
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": KIT.as_uri()}


def call(*words: object, **variables: str) -> None:
    status = subprocess.call(list(map(str, words)), env=os.environ | variables, cwd=ROOT)
    if status:
        sys.exit(status)


def pack_the_kit(python_version: str) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    download = [install.ensure(SPECS["tools"]).program("pip"), "download", "--dest", KIT]
    for_that_machine = ["--python-version", python_version, "--only-binary", ":all:"]
    for_that_machine += [f"--platform={platform}" for platform in PLATFORMS]
    call(*download, *for_that_machine, "-r", PINS / "build-tools.in", *FOR_THE_TESTS)
    release = ["--no-deps", "--no-binary", "horovod", "-r", PINS / "horovod.txt"]
    call(*download, *release)


def build() -> None:
    """In a venv that sees this Python's packages, which stay as they are."""
    if not KIT.is_dir():
        sys.exit(f"{KIT} is missing. Where there is a network: make gpu-kit")
    venv.create(ENVIRONMENT, clear=True, symlinks=True, with_pip=True)
    (site,) = ENVIRONMENT.glob("lib/python*/site-packages")
    theirs = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in theirs]
    (site / "the-machines.pth").write_text("".join(lines))
    call(PYTHON, "-m", "pip", "install", "--quiet", *FOR_THE_TESTS, **OFFLINE)

    variables = dict(OFFLINE)
    cards = machine.ask(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    if cards:  # to compile for these alone is quicker
        variables["HOROVOD_BUILD_CUDA_CC_LIST"] = ",".join(set(cards.replace(".", "").split()))
    setup = [
        "setup",
        "pytorch",
        "--gpu",
        "--into",
        ENVIRONMENT,
        "--wheel",
        ROOT / "build/gpu-wheels",
    ]
    call(sys.executable, "-m", "hvdbook", *setup, **variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("step", choices=["kit", "build", "run"])
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    args, for_pytest = parser.parse_known_args()
    if args.step == "kit":
        pack_the_kit(args.python_version)
    elif args.step == "build":
        build()
    else:
        call(PYTHON, "-m", "pytest", "--noconftest", *for_pytest)


if __name__ == "__main__":
    main()
