"""Seconds from `hvdbook run` to the first epoch with 98% on the full MNIST, on two ranks.

    python3 -m benchmarks.accuracy [NAME...] [--rounds 5] [--data-dir DIR]

The scripts run at their defaults, and each round has another seed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.common import judged, main_with
from hvdbook.content import catalog
from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.envs.steps import say
from hvdbook.errors import UserError
from hvdbook.measure import trials
from hvdbook.measure.scaling_report import ratios, spread, table, with_range
from hvdbook.processes import supervised

SKELETONS = ["pytorch_mnist", "keras_mnist", "gluon_mnist", "module_mnist"]
GOAL, MOST = 0.98, 2.0


def first_good_epoch(path: Path) -> int | None:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    good = (entry["epoch"] for entry in map(json.loads, lines) if entry["val_accuracy"] >= GOAL)
    return next(good, None)


def race(name: str, data: Path, seed: int, folder: Path) -> tuple[float, int]:
    """Returns the seconds and the epochs needed to reach the goal."""
    command = [sys.executable, "-m", "hvdbook", "run", name, "--no-cuda", f"--data-dir={data}"]
    command += [f"--seed={seed}", f"--output-dir={folder}"]
    with folder.with_suffix(".log").open("w") as log:
        started = time.perf_counter()
        with supervised(command, stdout=log, stderr=subprocess.STDOUT) as job:
            while True:
                ended = job.poll() is not None
                if epoch := first_good_epoch(folder / "metrics.jsonl"):
                    return time.perf_counter() - started, epoch
                if ended:
                    raise UserError(f"{name} ended below {GOAL:.0%}. Log: {log.name}")
                time.sleep(0.1)


def bench(args: argparse.Namespace, folder: Path) -> None:
    if not args.data_dir.is_dir():
        print(f"Skipped: the time to {GOAL:.0%}. Run `hvdbook data mnist`, or set MNIST_DIR.")
        return
    names = args.names or [*SKELETONS, "pytorch_fast_mnist"]
    for name in names:  # build first, so that it is not timed
        install.ensure(FRAMEWORKS[catalog.find_example(name).framework])
    times: dict[str, dict[int, float]] = {name: {} for name in names}
    epochs: dict[str, list[int]] = {name: [] for name in names}
    for number, name in trials.interleaved(names, args.rounds):
        times[name][number], epoch = race(name, args.data_dir, number, folder / f"{name}-{number}")
        epochs[name].append(epoch)
        say(f"round {number}, {name}: {times[name][number]:.1f} s, {epoch} epoch(s)")
    apis = [name for name in names if name in SKELETONS] or names
    fastest = min(apis, key=lambda name: median(times[name].values()))
    lines = [["script", "seconds", "epochs", f"against {fastest}", "target"]]
    for name in names:
        ratio = spread(ratios(times[name], times[fastest]))
        row = [name, with_range(spread(times[name].values()), ".1f")]
        row += [with_range(spread(epochs[name]), "g"), with_range(ratio, ".2f")]
        lines.append([*row, judged(ratio, most=MOST)])
    print(table(lines, left=1))


def add_flags(parser: argparse.ArgumentParser) -> None:
    default = os.getenv("MNIST_DIR") or "data/mnist"
    parser.add_argument("--data-dir", type=Path, default=default, metavar="DIR")


if __name__ == "__main__":
    main_with(bench, __doc__, [*SKELETONS, "pytorch_fast_mnist"], add_flags)
