"""Installed outside the checkout, the command runs the same job."""

import re
import subprocess
import sys

import pytest

from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import SCRIPTS, TIMEOUT, copy_project, hvdbook, write
from tests.support.notebooks import ALL_NOTEBOOKS


def call(*command, **options):
    subprocess.run(command, check=True, timeout=TIMEOUT, **options)


def modules_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_installed(any_framework, tmp_path, source):
    clone, pip = copy_project(tmp_path / "clone"), [sys.executable, "-m", "pip", "--quiet"]
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "--quiet"], ["add", "."], [*who, "commit", "--quiet", "-m", "test"]):
        call("git", *words, cwd=clone)
    origin = {"wheel": clone, "git": f"git+file://{clone}"}[source]
    call(*pip, "wheel", "--no-index", "--no-build-isolation", origin, cwd=tmp_path)
    call(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    call(*pip, "--python", venv, "install", "--no-index", *tmp_path.glob("*.whl"))
    (site,) = venv.glob("lib/*/site-packages")
    programs = [path.relative_to(clone) for path in clone.glob("hvdbook/*/in_env/**/*.py")]
    assert programs and [path for path in programs if not (site / path).exists()] == []

    name = next(iter(SCRIPTS))
    outside = {"command": [venv / "bin/hvdbook"], "cwd": tmp_path, "env": {"PYTHONPATH": None}}
    run = train_exactly(name, tmp_path / "installed", **outside).ok()
    assert re.search(f"{venv}/.*: 6001 training", run.output), "it must carry its own sample"
    assert "Setting up" not in run.output, "equal pins and patches name the same environment"
    assert_same_training(run.metrics, train_exactly(name, tmp_path / "ours").ok().metrics, rel=0)
    assert hvdbook("list", **outside).ok().output == hvdbook("list").output
    hvdbook("new", name, "mine", **outside).ok()
    (share,) = venv.glob("lib/*/site-packages/hvdbook/share/examples")
    support = modules_in(clone / "examples/hvd_utils")
    folders = {path.parent for path in share.glob("**/*_*.py") if "hvd_utils" not in path.parts}
    assert len(folders) == 7
    assert all(modules_in(folder / "hvd_utils") == support for folder in {share, *folders})

    edited = write(tmp_path / "hvdbook-notebooks/notebooks/collectives.ipynb", "edited")
    hvdbook("lab", any_framework, "--version", **outside).ok()
    assert {path.stem for path in edited.parent.iterdir()} == ALL_NOTEBOOKS.keys()
    assert edited.read_text() == "edited" and (edited.parents[1] / "data/mnist-sample").is_dir()
