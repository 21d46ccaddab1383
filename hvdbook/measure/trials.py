"""One measured run of a training script, for `scale` and the benchmarks."""

from __future__ import annotations

import json
import math
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any, TypeVar

from hvdbook.content.catalog import Script
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.launch import launcher
from hvdbook.processes import exit_status, supervised

RUNNER = PACKAGE / "measure/in_env/run_script.py"
REPORT = re.compile("hvdbook-measured (.*)")  # the line that it prints
Item = TypeVar("Item")


@dataclass(frozen=True)
class Trial:
    images_per_second: float  # of all ranks
    epochs: list[float]  # the same, epoch by epoch
    peak_mb: float  # of the largest rank
    threads: str
    hosts: dict[str, list[int]]  # each host's ranks and cores
    data_share: float | None = None  # of the time spent in training
    step_ms: float | None = None


def interleaved(items: Sequence[Item], rounds: int) -> Iterator[tuple[int, Item]]:
    """Alternates forwards and backwards, so that drift in the machine's speed favours no item."""
    for number in range(rounds):
        yield from ((number + 1, item) for item in (items[::-1] if number % 2 else items))


def takes_folder(script: Script) -> bool:
    return script.takes("--output-dir")


def speeds(report: dict, name: str) -> list[float]:
    """Each epoch's speed. The first epoch is warm-up, and counts only if it is the only one."""
    if not report["lines"]:
        raise UserError(f"{name} wrote no metrics.jsonl, so there is nothing to measure.")
    rates = [rate for rate, _ in report["speeds"]]
    if not rates or not all(0 < rate < math.inf for rate in rates):
        raise UserError(
            f"{name} must write a positive images_per_second, for all ranks, to its metrics.jsonl."
        )
    return rates[1:] or rates


def summary(reports: list[dict], apart: bool, name: str) -> Trial:
    hosts = {}
    for host in dict.fromkeys(report["host"] for report in reports):
        there = [report for report in reports if report["host"] == host]
        bound_to = {core for report in there for core in report["cores"]}
        hosts[host] = [len(there), min(len(bound_to), there[0].get("quota") or len(bound_to))]
    each = [speeds(report, name) for report in (reports if apart else reports[:1])]
    epochs = [sum(rates) for rates in zip(*each)]
    trial = Trial(
        median(epochs),
        epochs,
        max(report["peak_mb"] for report in reports),
        reports[0]["threads"],
        hosts,
    )
    data, compute = (mean(r["seconds"].get(key, 0) for r in reports) for key in ("data", "compute"))
    if not data + compute:
        return trial
    first, last = reports[0]["speeds"][0][1], reports[0]["speeds"][-1][1]
    counted = isinstance(first, int) and isinstance(last, int) and last > first
    step_ms = 1e3 * (data + compute) / (last - first) if counted else None
    return replace(trial, data_share=data / (data + compute), step_ms=step_ms)


def run(
    job: launcher.Job, log: Path, sharing: int, apart: bool = False, watch: bool = False
) -> Trial:
    """Each rank gets 1/`sharing` of its host's cores. Ranks that are `apart` do not communicate.

    With `watch`, they also note how much of their time goes to fetching data.
    """
    folder = log.absolute().with_suffix(".work") if takes_folder(job.script) else None
    settings = {"folder": folder and str(folder), "sharing": sharing, "apart": apart}
    job = replace(job, runner=[*job.runner, str(RUNNER), json.dumps({**settings, "watch": watch})])
    command, environment = launcher.prepare(job)
    try:
        with log.open("w") as file:
            print(shlex.join(command), file=file, flush=True)
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            with supervised(command, env=environment.variables(), **streams) as process:
                status = exit_status(process.wait())
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)

    output, name = log.read_text(errors="replace"), job.script.path.name
    found = [REPORT.findall(text) for text in launcher.rank_outputs(output)]
    reports = [json.loads(line) for lines in found for line in lines]
    if status or len(reports) != job.ranks:
        what = f"failed with status {status}" if status else "ended before it could be measured"
        last = "\n".join(output.strip().splitlines()[1:][-8:])
        raise UserError(f"{name} {what} on {job.ranks} rank(s):\n{last}\nLog: {log}")
    return summary(sorted(reports, key=lambda report: report["rank"]), apart, name)
