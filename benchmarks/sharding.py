"""The memory of a rank with the sharded optimizer, against one with DistributedOptimizer.

    python3 -m benchmarks.sharding [RANKS...] [--rounds 5]

Each arm takes three steps of AdamW on a model of 403 MB. The figure is by how much that raises
the peak of rank 0's resident memory, from just before the model is made.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.common import main_with
from hvdbook.errors import UserError
from hvdbook.measure import trials
from hvdbook.measure.scaling_report import ratios, spread, table, with_range
from hvdbook.processes import supervised

RANKS = ["1", "2", "4"]
ARMS = ["replicated", "sharded"]
IN_A_RANK = Path(__file__).with_name("sharding_in_a_rank.py")


def megabytes(arm: str, ranks: str, log: Path) -> float:
    command = [sys.executable, "-m", "hvdbook", "run", str(IN_A_RANK), "-np", ranks, arm]
    with (
        log.open("w") as file,
        supervised(command, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        process.wait()
    found = re.search(r"([\d.]+) MB more", log.read_text())
    if process.returncode or not found:
        raise UserError(f"the {arm} optimizer failed on {ranks} rank(s). See {log}.")
    return float(found[1])


def bench(args: argparse.Namespace, folder: Path) -> None:
    rows = [["ranks", "replicated MB", "sharded MB", "ratio"]]
    for ranks in args.names or RANKS:
        peaks: dict[str, dict[int, float]] = {arm: {} for arm in ARMS}
        for number, arm in trials.interleaved(ARMS, args.rounds):
            peaks[arm][number] = megabytes(arm, ranks, folder / f"{ranks}-{arm}-{number}.log")
        ratio = spread(ratios(peaks["sharded"], peaks["replicated"]))
        medians = [f"{median(each.values()):,.0f}" for each in peaks.values()]
        rows.append([ranks, *medians, with_range(ratio, ".2f")])
    print(table(rows, left=1))


if __name__ == "__main__":
    main_with(bench, __doc__, RANKS)
