"""What `hvdbook check` costs: memory on ResNet-50, and time on the MNIST scripts.

    python3 -m benchmarks.check [SCRIPT...] [--rounds 5]

Memory is the peak of the summed PSS of all of a command's processes, against `hvdbook run`.
The MNIST scripts read MNIST_DIR if it is set, and otherwise the sample.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import judged, main_with
from hvdbook.content import catalog
from hvdbook.errors import UserError
from hvdbook.measure import trials
from hvdbook.measure.scaling_report import ratios, spread, table, with_range
from hvdbook.processes import descendants, supervised

APIS = ("pytorch", "keras", "gluon", "module")
NAMES = [f"{api}_{data}" for data in ("imagenet", "mnist") for api in APIS]
RESNET_50 = ["--synthetic", "--epochs", "1", "--steps-per-epoch", "6", "--batch-size", "4"]
MOST_MEMORY = 1.2
MOST_SECONDS = 60
SAMPLE_SECONDS = 0.1


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def memory_mb() -> float:
    total = 0
    for process in descendants():
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{process}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"(?m)^Pss: +(\d+)", text)))
    return total * 1024 / 1e6


def cost_of(words: list[str], log: Path, watch_memory: bool) -> Cost:
    command = [sys.executable, "-m", "hvdbook", *words, "--no-cuda"]
    started = time.perf_counter()
    peak_mb = 0.0
    with log.open("w") as file, supervised(command, stdout=file, stderr=file) as process:
        while process.poll() is None:
            peak_mb = max(peak_mb, memory_mb() if watch_memory else 0)
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise UserError(f"{' '.join(words)} failed. See {log}.")
    return Cost(time.perf_counter() - started, peak_mb)


def memory_row(name: str, rounds: int, folder: Path) -> list[str]:
    peaks: dict[str, dict[int, float]] = {"run": {}, "check": {}}
    for number, command in trials.interleaved(list(peaks), rounds):
        output = folder / f"{name}-{command}-{number}"
        words = [command, name, *RESNET_50, "--output-dir", str(output)]
        peaks[command][number] = cost_of(words, output.with_suffix(".log"), True).peak_mb
    ratio = spread(ratios(peaks["check"], peaks["run"]))
    medians = [f"{median(each.values()):,.0f}" for each in peaks.values()]
    return [name, *medians, with_range(ratio, ".2f"), judged(ratio, most=MOST_MEMORY)]


def time_row(name: str, rounds: int, folder: Path) -> list[str]:
    words = [
        "check",
        name,
        "--data-dir",
        os.getenv("MNIST_DIR", str(catalog.ROOT / catalog.SAMPLE)),
    ]
    logs = [folder / f"{name}-{number}.log" for number in range(rounds)]
    seconds = spread([cost_of(words, log, False).seconds for log in logs])
    return [name, with_range(seconds, ".0f"), judged(seconds, most=MOST_SECONDS)]


def bench(args: argparse.Namespace, folder: Path) -> None:
    memory = [["script", "run MB", "check MB", "ratio", "target"]]
    times = [["script", "check s", "target"]]
    for name in args.names or NAMES:
        if name.endswith("_imagenet"):
            memory.append(memory_row(name, args.rounds, folder))
        else:
            times.append(time_row(name, args.rounds, folder))
    for rows in (memory, times):
        if len(rows) > 1:
            print(table(rows, left=1))


if __name__ == "__main__":
    main_with(bench, __doc__, NAMES)
