"""Runs the real command, always under a timeout."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from hvdbook.content import catalog
from hvdbook.envs.specs import FRAMEWORKS

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "data/mnist-sample"
CHOSEN = os.environ.get("FRAMEWORKS", "").split() or list(FRAMEWORKS)
RECIPES = {name: s for name, s in catalog.examples().items() if s.is_recipe}
MINIMAL = {name: s for name, s in catalog.examples().items() if name.endswith("_minimal")}
PAIRED = {name: s for name, s in catalog.examples().items() if name not in RECIPES | MINIMAL}
ALL_SCRIPTS = {name: s for name, s in PAIRED.items() if name.endswith("_mnist")}
SCRIPTS = {name: s for name, s in ALL_SCRIPTS.items() if s.framework in CHOSEN}
ALL_IMAGENET = {name: s for name, s in PAIRED.items() if name.endswith("_imagenet")}
IMAGENET = {name: s for name, s in ALL_IMAGENET.items() if s.framework in CHOSEN}
TIMEOUT = 300


@dataclass
class Result:
    status: int
    output: str
    folder: Path | None = None

    def ok(self):
        assert self.status == 0, self.output
        return self

    def fails_with(self, *texts):
        """A failure with a message, not a crash."""
        assert self.status != 0, self.output
        assert all(text in self.output for text in texts), self.output
        assert "Traceback" not in self.output, self.output
        return self

    def lines(self, rank):
        """What one rank wrote to stdout, under Gloo or Open MPI."""
        # mpirun tags each write, so one line of the output can hold pieces from several ranks.
        pieces = re.findall(rf"\[(?:1,)?{rank}\]<stdout>:(.*?(?:\n|(?=\[1,\d+\]<)))", self.output)
        return "".join(pieces).split("\n")[:-1]

    @property
    def metrics(self):
        text = (self.folder / "metrics.jsonl").read_text()
        return [json.loads(line) for line in text.splitlines()]


@contextlib.contextmanager
def started(*words, env=None, root=ROOT, command=(sys.executable, "-m", "hvdbook"), **options):
    """A running hvdbook. A variable that `env` sets to None is removed."""
    unset = {"OMP_NUM_THREADS": None, "TTY_INTERACTIVE": None}
    variables = {**os.environ, "PYTHONPATH": root, **unset, **(env or {})}
    defaults = {"cwd": root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(
        [*map(str, command), *map(str, words)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        **{**defaults, **options},
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(30)


def as_in_a_terminal():
    """For preexec_fn. A shell's background jobs, perhaps this pytest, ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish(process, timeout=TIMEOUT):
    output = process.communicate(timeout=timeout)[0]
    return Result(process.returncode, output.decode(errors="replace"))


def hvdbook(*words, timeout=TIMEOUT, **options):
    with started(*words, **options) as process:
        return finish(process, timeout)


def train(path, folder, *flags, ranks=2, **options):
    words = ["run", path, "-np", ranks, "--no-cuda", "--output-dir", folder, *flags]
    result = hvdbook(*words, **options)
    result.folder = folder
    return result


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def copy_project(folder):
    """What a clone holds, uncommitted work included."""
    for name in ("hvdbook", "examples", "notebooks", "data/mnist-sample", "data/text-sample"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wrapped(script, folder, code):
    """A program that imports the unedited script as `script`, runs this code, and then main()."""
    head = f"import sys\nsys.path.append({str(script.path.parent)!r})\n"
    head += f"import {script.path.stem} as script\n"
    end = "if __name__ == '__main__':\n    script.main()\n"
    return write(folder / "wrapped.py", f"{head}{code}\n{end}")


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"still waiting after {timeout} s")
        time.sleep(0.02)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living
