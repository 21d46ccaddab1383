"""Horovod at its defaults against DDP, and against itself without shared memory.

    python3 -m benchmarks.allreduce [NAME...] [--rounds 5]

A round is one job, in which the variants (arms) take turns: see in_one_job.py. A round's ratio is
the median over those turns. In the arm `no data`, the ranks synchronize but send no gradients.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.common import judged, main_with
from benchmarks.stopwatch import Round
from hvdbook.envs.steps import say
from hvdbook.errors import UserError
from hvdbook.measure.scaling_report import spread, table, with_range
from hvdbook.processes import supervised

FOLDER = Path(__file__).resolve().parent
UNSHARED = "no shared memory"


@dataclass(frozen=True)
class Contest:
    work: str
    turns: int
    launch: str = "-np 2"
    rival: str = "DDP"
    least_speed: dict[str, float] = field(default_factory=dict)  # of some arms, against the rival
    ranks_side: str = "in_one_job.py"
    path: Path | None = None  # for the ranks' side, which otherwise gets the name of a new file


TWO_HOSTS = "-np 4 -H localhost:2,127.0.0.1:2"  # to Horovod, each name is a host
NO_SLOWER = {"defaults": 1.0}
CONTESTS = {
    "mnist": Contest("mnist", 31, least_speed={"defaults": 0.97, UNSHARED: 1.0}),
    "resnet18": Contest("resnet18", 11, least_speed={"defaults": 1.10, UNSHARED: 1.0}),
    "transformer": Contest("transformer", 11, least_speed={"defaults": 1.0, UNSHARED: 1.0}),
    "bare": Contest("bare", 11, least_speed={"defaults": 2.5}),
    "mnist-8-ranks": Contest("mnist", 7, "-np 8", UNSHARED, NO_SLOWER),
    "bare-8-ranks": Contest("bare", 5, "-np 8", UNSHARED, NO_SLOWER),
    "mnist-2-hosts": Contest("mnist", 11, TWO_HOSTS, UNSHARED, NO_SLOWER),
    "bare-2-hosts": Contest("bare", 7, TWO_HOSTS, UNSHARED, NO_SLOWER),
}


def play(contest: Contest, log: Path) -> Round:
    command = [sys.executable, "-m", "hvdbook", "run", str(FOLDER / contest.ranks_side)]
    command += [*contest.launch.split(), contest.work, str(contest.turns)]
    command.append(str(contest.path or log.with_suffix(".store")))
    env = {**os.environ, "OMP_NUM_THREADS": "1", "HOROVOD_SHARED_MEMORY": "1"}
    env["PYTHONPATH"] = str(FOLDER.parent)
    with log.open("w") as file, supervised(command, env=env, stdout=file, stderr=file) as job:
        status = job.wait(1800)
    results = re.findall(r"result (.*)", log.read_text())
    if status or not results:
        raise UserError(f"the job failed. Log: {log}")
    return json.loads(results[0])


def play_rounds(name: str, contest: Contest, count: int, folder: Path) -> list[Round]:
    rounds = []
    for number in range(1, count + 1):
        say(f"{name}: round {number} of {count}")
        rounds.append(play(contest, folder / f"{name}-{number}.log"))
    return rounds


def speed(arm: str, rival: str, one_round: Round) -> float:
    """Compares turn by turn, because only neighbouring turns see the same machine speed."""
    pairs = zip(one_round[arm], one_round[rival])
    return median(theirs["seconds"] / ours["seconds"] for ours, theirs in pairs)


def typical(figure: str, arm: str, rounds: list[Round]) -> float:
    return median(turn[figure] for one_round in rounds for turn in one_round[arm])


def rows(name: str, contest: Contest, rounds: list[Round]) -> list[list[str]]:
    found = []
    for arm in sorted(rounds[0], key=lambda arm: arm != "defaults"):
        if arm != contest.rival:
            ratio = spread(speed(arm, contest.rival, one_round) for one_round in rounds)
            target = judged(ratio, least=contest.least_speed.get(arm))
            milliseconds = f"{1e3 * typical('seconds', arm, rounds):.1f}"
            found.append([name, arm, contest.rival, milliseconds, with_range(ratio, ".2f"), target])
    return found


def compare(contests: dict[str, Contest], args: argparse.Namespace, folder: Path) -> None:
    lines = [["work", "arm", "against", "ms per step", "speed ratio", "target"]]
    for name in args.names or contests:
        lines += rows(name, contests[name], play_rounds(name, contests[name], args.rounds, folder))
    print(table(lines, left=3))


def bench(args: argparse.Namespace, folder: Path) -> None:
    compare(CONTESTS, args, folder)


if __name__ == "__main__":
    main_with(bench, __doc__, list(CONTESTS))
