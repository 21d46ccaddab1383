"""`horovodrun -np 2 true`, against the stock launcher.

    python3 -m benchmarks.launcher [FRAMEWORK...] [--rounds 5]

The stock one is a copy of our Horovod with every Python file from the release, which it downloads.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import time
from pathlib import Path
from statistics import median

from benchmarks.common import judged, main_with
from hvdbook.envs import install, plans
from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.envs.steps import run_step
from hvdbook.errors import UserError
from hvdbook.measure import trials
from hvdbook.measure.scaling_report import ratios, spread, table, with_range
from hvdbook.processes import supervised

MOST = 0.25


def make_stock(environment: Environment, folder: Path) -> Path:
    """A folder for PYTHONPATH."""
    if not (release := folder / plans.SOURCE / "horovod").exists():
        fetch, variables = plans.fetch_step(environment), environment.variables()
        with (folder / "fetch.log").open("w") as log:
            run_step(fetch, fetch.title, folder, variables, log)
    (ours,) = environment.path.glob("lib/*/site-packages/horovod")
    stock = shutil.copytree(ours, folder / environment.spec.name / "horovod")
    for path in stock.rglob("*.py"):
        original = release / path.relative_to(stock)
        if original.exists():  # or else it is a module that we add, which no stock one imports
            shutil.copyfile(original, path)
    subprocess.run([environment.program("python"), "-m", "compileall", "-qq", stock], check=True)
    return stock.parent


def seconds(environment: Environment, stock: Path | None) -> float:
    variables = environment.variables() | ({"PYTHONPATH": str(stock)} if stock else {})
    command = [environment.program("horovodrun"), "-np", "2", "true"]
    started = time.perf_counter()
    with supervised(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        output, took = job.communicate(timeout=300)[0], time.perf_counter() - started
    if job.returncode:
        raise UserError(f"horovodrun failed:\n{output.decode(errors='replace')}")
    return took


def bench(args: argparse.Namespace, folder: Path) -> None:
    lines = [["framework", "ours s", "stock s", "ratio", "target"]]
    for name in args.names or FRAMEWORKS:
        environment = install.ensure(FRAMEWORKS[name])
        stock = make_stock(environment, folder)
        times: dict[Path | None, dict[int, float]] = {None: {}, stock: {}}
        seconds(environment, stock)  # so that neither reads its files from a cold disk
        for number, which in trials.interleaved([None, stock], args.rounds):
            times[which][number] = seconds(environment, which)
        ratio = spread(ratios(times[None], times[stock]))
        row = [name, *(f"{median(each.values()):.2f}" for each in times.values())]
        lines.append([*row, with_range(ratio, ".2f"), judged(ratio, most=MOST)])
        shutil.rmtree(stock)
    shutil.rmtree(folder / plans.SOURCE)
    print(table(lines, left=1))


if __name__ == "__main__":
    main_with(bench, __doc__, list(FRAMEWORKS))
