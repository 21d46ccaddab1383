"""Implements `plot`: reads the runs, has an environment's matplotlib draw them, and saves that."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hvdbook.envs import machine
from hvdbook.envs.environments import ready_environment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.envs.steps import say
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.findings import listed
from hvdbook.measure import curves, metrics

PLOTTER = PACKAGE / "measure/in_env/plot_curves.py"
DEFAULT_OUTPUT = Path("curves.png")
SOFTWARE = "hvdbook plot"  # in the picture's metadata
MOST_PANELS = 48
FIND_MATPLOTLIB = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('matplotlib'))"


def is_our_plot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"tEXtSoftware\0{SOFTWARE}".encode() in file.read(1024)


def choose_output(asked: Path | None) -> Path:
    if asked is None:
        if os.path.lexists(DEFAULT_OUTPUT) and not is_our_plot(DEFAULT_OUTPUT):
            raise UserError(
                f"{DEFAULT_OUTPUT} exists, and is not an earlier plot of this command. "
                "Name the file to write with --output."
            )
        return DEFAULT_OUTPUT
    if asked.suffix.lower() != ".png" or asked.is_dir():
        raise UserError(f"--output must name a file that ends in .png, not {asked}.")
    return asked


def pythons() -> Iterator[str]:
    for framework in FRAMEWORKS:
        if environment := ready_environment(framework):
            yield environment.program("python")
    yield sys.executable


def has_matplotlib(python: str) -> bool:
    return machine.ask([python, "-c", FIND_MATPLOTLIB]) is not None


def choose_python(use_env: Path | None) -> str:
    """Never sets up an environment, as that takes minutes and gigabytes."""
    if use_env:
        python = str(use_env.expanduser().absolute() / "bin/python")
        if not has_matplotlib(python):
            raise UserError(f"{use_env} has no bin/python with matplotlib.")
        return python
    for python in pythons():
        if has_matplotlib(python):
            return python
    raise UserError(
        "plot needs matplotlib, which every framework's environment has, but none is set up. "
        "Run `hvdbook setup FRAMEWORK`, or name an environment that has it with --use-env."
    )


def with_fewer_panels(chart: curves.Chart) -> curves.Chart:
    titles = list(chart.panels)
    if left_out := titles[MOST_PANELS:]:
        say(f"Warning: a plot has at most {MOST_PANELS} panels. Left out: {listed(left_out)}.")
    return replace(chart, panels={title: chart.panels[title] for title in titles[:MOST_PANELS]})


def draw(chart: curves.Chart, python: str) -> bytes:
    done = subprocess.run(
        [python, str(PLOTTER), SOFTWARE],
        input=json.dumps(asdict(chart)).encode(),
        env={**os.environ, "MPLBACKEND": "agg"},  # a notebook's backend may not be installed there
        capture_output=True,
    )
    if done.returncode:
        raise UserError(f"the plot failed:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


def save(picture: bytes, path: Path) -> None:
    """A failure leaves the earlier picture as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(picture)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Change --output.") from None


def plot(runs: Sequence[Path], output: Path | None, use_env: Path | None) -> Path:
    """Returns the picture's path."""
    output = choose_output(output)
    files = {file.resolve(): file for file in map(metrics.locate, runs)}  # each run only once
    chart = curves.chart({file: metrics.read(file) for file in files.values()})
    save(draw(with_fewer_panels(chart), choose_python(use_env)), output)
    return output
