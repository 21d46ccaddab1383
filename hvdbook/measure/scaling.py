"""Runs a script repeatedly at several job sizes, and saves the results."""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hvdbook import marks
from hvdbook.content.catalog import Notebook, Script
from hvdbook.envs.cores import usable_cores
from hvdbook.envs.environments import Environment
from hvdbook.envs.steps import clock, say
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE
from hvdbook.launch import hosts, launcher
from hvdbook.measure import scaling_report, trials
from hvdbook.measure.plotting import has_matplotlib

FORMAT = 1
PLOTTER = PACKAGE / "measure/in_env/plot_scaling.py"
SHORT_RUN = ["--epochs", "3", "--steps-per-epoch", "20"]  # the user's own flags come later, and win


def slots_of(job: launcher.Job, ranks: int) -> dict[str, int]:
    return hosts.parse(job.hosts, ranks) if job.hosts is not None else {"localhost": ranks}


def default_sizes(job: launcher.Job) -> list[int]:
    """Doubling, up to all slots; on this machine up to 4, if it has the cores."""
    if job.hosts is None:
        return [1, 2, 4] if usable_cores() >= 4 else [1, 2]
    most = sum(slots_of(job, 1).values())
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def fullest_host(slots: dict[str, int], ranks: int) -> int:
    """How many ranks share a host, at most. Horovod fills the hosts in their order."""
    taken: dict[str, int] = {}
    for name, count in slots.items():
        host, here = "localhost" if hosts.is_loopback(name) else name, min(count, ranks)
        taken[host], ranks = taken.get(host, 0) + here, ranks - here
    return max(taken.values())


def write(folder: Path, result: dict) -> None:
    """Called after every run, so that a failure or a Ctrl-C does not lose earlier results."""
    result["sizes"] = scaling_report.summarise(result["runs"])
    result["warnings"] = scaling_report.warnings(result["runs"])
    (draft := folder / "partial-scaling.json").write_text(json.dumps(result, indent=1) + "\n")
    draft.replace(folder / "scaling.json")


def plot(folder: Path, environment: Environment) -> None:
    command = [environment.program("python"), str(PLOTTER), str(folder.absolute())]
    done = subprocess.run(command, env=environment.variables(), capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"the plot failed; the data is in {folder}/scaling.json.\n{done.stderr}")


KNOWN_LOADERS = ["hvd_utils.images.loader.ThreadedLoader", "hvd_utils.pytorch.prefetch.prefetch"]


def has_data_mark(script: Script) -> bool:
    """The loaders of the ImageNet scripts are known, so they need no mark."""
    has_known_loader = any(loader in script.source.imports for loader in KNOWN_LOADERS)
    return has_known_loader or "data" in marks.find(marks.read(script.path))


def scale(job: launcher.Job, sizes: Sequence[int], rounds: int, folder: Path | None) -> int:
    name = job.script.path.stem
    if isinstance(job.script, Notebook):
        raise UserError("cannot measure a notebook. Use a script that writes metrics.jsonl.")
    data_marked = has_data_mark(job.script)
    folder = folder or Path("runs", f"scale-{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    if (folder / "scaling.json").exists():
        raise UserError(f"{folder} already contains results. Change --output-dir.")
    sizes = sorted(set(sizes or default_sizes(job)))
    slots = slots_of(job, sizes[-1])
    sharing, cores = fullest_host(slots, sizes[-1]), usable_cores()
    if all(map(hosts.is_loopback, slots)) and sharing > cores:
        say(f"Warning: {scaling_report.crowded(sharing, cores, 'this machine')}")
    if job.script.takes("--steps-per-epoch") and job.script.takes("--epochs"):
        job = replace(job, arguments=[*SHORT_RUN, *job.arguments])
    _, environment = launcher.prepare(replace(job, ranks=sizes[-1], runner=["-"]))

    # A single rank never communicates. Independent ranks each need a folder for their files.
    separable = trials.takes_folder(job.script)
    if not separable:
        say(f"{job.script.path.name} has no --output-dir, so its time cannot be broken down.")
    kinds = [
        (n, apart) for n in sizes for apart in (False, True) if not apart or (separable and n > 1)
    ]
    plan = list(trials.interleaved(kinds, rounds))
    result: dict = {"format": FORMAT, "script": name, "flags": list(job.arguments), "runs": []}
    result["data_marked"] = data_marked
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    for count, (number, (ranks, apart)) in enumerate(plan, 1):
        if apart and not separable:
            continue
        mode = " without communication" * apart
        say(f"[{count}/{len(plan)}] round {number}, {ranks} rank(s){mode}: ", end="")
        log = folder / "logs" / f"round{number}-np{ranks}{'-apart' * apart}.log"
        watch = separable and (apart or ranks == 1)
        try:
            trial = trials.run(replace(job, ranks=ranks), log, sharing, apart, watch)
        except UserError:
            say("failed")
            if not apart:
                raise
            say(f"Its ranks cannot run independently, so its time is not broken down. Log: {log}")
            separable = False
            continue
        result["runs"].append({"round": number, "ranks": ranks, "apart": apart, **asdict(trial)})
        write(folder, result)
        left = (time.monotonic() - started) / count * (len(plan) - count)
        rest = f", about {clock(left)} to go" if count < len(plan) else "\n"
        say(f"{trial.images_per_second:,.1f} images/s{rest}")

    print(scaling_report.render(result), flush=True)
    if job.use_env and not has_matplotlib(environment.program("python")):
        print(f"\nThere is no plot, as {job.use_env} lacks matplotlib.")
    else:
        plot(folder, environment)
        print(f"\nPlot: {folder / 'scaling.png'}")
    print(f"Data: {folder / 'scaling.json'}")
    return 0
