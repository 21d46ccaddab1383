"""How time and memory grow with a tensor, a model and a data set that are ten times as large.

    python3 -m benchmarks.growth [NAME...] [--rounds 5]

tensor      an allreduce in place, of 64 MB and of 640 MB
parameters  a training step with 100 and with 1,000 layers of 256 KB
data        an epoch of pytorch_mnist, on 6,000 and on 60,000 images of noise

For the first two, memory is what a step takes on top of the tensor, or of what the model's
earlier steps have used. For the data set, it is a rank's whole peak.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import shutil
import struct
from pathlib import Path
from statistics import median

from benchmarks import allreduce, turns
from benchmarks.common import main_with
from benchmarks.stopwatch import Round
from hvdbook.content import catalog
from hvdbook.envs.steps import say
from hvdbook.launch import launcher
from hvdbook.measure.scaling_report import spread, table, with_range

NAMES = ["tensor", "parameters", "data"]
IMAGES = {"small": 6_000, "large": 60_000}


def write_idx(path: Path, shape: list[int], values: range) -> None:
    header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
    path.write_bytes(header + bytes(random.Random(0).choices(values, k=math.prod(shape))))


def mnist_job(images: int, folder: Path) -> launcher.Job:
    folder.mkdir(parents=True)
    for part, count in (("train", images), ("t10k", 100)):
        write_idx(folder / f"{part}-images-idx3-ubyte", [count, 28, 28], range(256))
        write_idx(folder / f"{part}-labels-idx1-ubyte", [count], range(10))
    script = catalog.find_example("pytorch_mnist")
    job = launcher.Job(script, ["--no-cuda", f"--data-dir={folder}"], 2)
    launcher.prepare(job)  # build first, so that it is not timed
    return job


def rounds_of_epochs(count: int, folder: Path) -> list[Round]:
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = {arm: mnist_job(images, folder / "data" / arm) for arm, images in IMAGES.items()}
    rounds = []
    for number in range(1, count + 1):
        say(f"data: round {number} of {count}")
        players = [(job, False, folder / f"data-{arm}-{number}.log") for arm, job in jobs.items()]
        one_round = {}
        for arm, trial in zip(jobs, turns.play(players, epochs=3)):
            seconds = [IMAGES[arm] / images_a_second for images_a_second in trial.epochs]
            one_round[arm] = [{"seconds": each, "mb": trial.peak_mb} for each in seconds]
        rounds.append(one_round)
    shutil.rmtree(folder / "data")
    return rounds


def row(name: str, rounds: list[Round]) -> list[str]:
    growth = spread(allreduce.speed("small", "large", one_round) for one_round in rounds)
    times = [f"{1e3 * allreduce.typical('seconds', arm, rounds):,.0f}" for arm in IMAGES]
    peaks = [median(max(turn["mb"] for turn in each[arm]) for each in rounds) for arm in IMAGES]
    return [name, *times, with_range(growth, ".1f"), *(f"{peak:,.0f}" for peak in peaks)]


def bench(args: argparse.Namespace, folder: Path) -> None:
    lines = [["ten times the", "ms before", "ms after", "growth", "MB before", "MB after"]]
    for name in args.names or NAMES:
        if name == "data":
            rounds = rounds_of_epochs(args.rounds, folder)
        else:
            rounds = allreduce.play_rounds(name, allreduce.Contest(name, 7), args.rounds, folder)
        lines.append(row(name, rounds))
    print(table(lines, left=1))


if __name__ == "__main__":
    main_with(bench, __doc__, NAMES)
