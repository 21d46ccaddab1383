"""Checks a job's ranks before a long run: their hosts and devices, communication, and problems.

This file needs nothing else, and works under any launcher and with any Horovod:

    srun --mpi=pmix python doctor.py pytorch --data-dir /data/imagenet
    mpirun -np 8 python doctor.py tensorflow

Rank 0 prints a table and its findings. The exit status is 1 if one of them is an error.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import importlib
import os
import sys
import threading
import time
from pathlib import Path

from hvdbook.doctor.flags import add_probe_flags
from hvdbook.doctor.in_env.cores import check_cores, core_facts, threads_asked_for
from hvdbook.doctor.in_env.data import check_data, measure_reading
from hvdbook.doctor.in_env.gpus import check_gpus, choose_device
from hvdbook.doctor.in_env.ranks import HOST, check_launch
from hvdbook.doctor.in_env.speed import shared_memory, summing, time_allreduce, transports
from hvdbook.doctor.in_env.stragglers import check_stragglers, work_rate
from hvdbook.doctor.in_env.versions import check_build, check_versions, version_facts
from hvdbook.doctor.report import as_json, finished, render
from hvdbook.findings import Finding
from hvdbook.launcher_variables import processes_started

MODULES = {"mxnet": "mxnet", "pytorch": "torch", "tensorflow": "tensorflow"}


def examine(args: argparse.Namespace, stage: list[str], report: dict) -> bool:
    """Fills in the report as it goes. Returns whether this rank is the one to print it."""
    # A stock Horovod would abort after 30 s, before a late rank could be named.
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(args.timeout + 10)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    threads = threads_asked_for()  # before a framework can set the variable
    name = args.framework
    framework = importlib.import_module(MODULES[name])
    report["findings"] += check_build(name, framework.__version__)
    if report["findings"]:
        return True
    hvd = importlib.import_module(f"horovod.{MODULES[name]}")
    if not hasattr(hvd, "init"):  # horovod.torch only warns
        raise ImportError(f"Horovod was built without {name}")

    stage.append("waiting for the other ranks in hvd.init()")
    arrived = time.perf_counter()
    hvd.init()
    waited = time.perf_counter() - arrived

    stage.append("looking at its devices and data")
    gpu, device_facts = choose_device(name, framework, hvd, args.no_cuda)
    facts = {
        "host": HOST,
        "rank": hvd.rank(),
        "local_rank": hvd.local_rank(),
        **device_facts,
        **core_facts(threads, hvd.local_size()),
        "started": processes_started(),
        **version_facts(name, framework, hvd),
        "waited_seconds": waited,
        "work_per_second": work_rate(),
        "data": args.data_dir and measure_reading(Path(args.data_dir)),
    }
    prepare = summing(name, framework, hvd, gpu)

    stage.append("exchanging tensors with the other ranks")
    # TensorFlow would send this through NCCL, which has not been checked yet.
    with framework.device("CPU") if name == "tensorflow" else contextlib.nullcontext():
        ranks = hvd.allgather_object(facts, name="ranks")
    report.update(ranks=ranks, findings=diagnose(ranks), using=transports(hvd, gpu))
    report["shared_memory"] = shared_memory(hvd, gpu)

    stage.append("timing the allreduce")
    errors = {found.name for found in report["findings"] if found.level == "error"}
    if hvd.size() > 1 and not errors & {"shared-gpu", "no-gpu"}:  # with those errors, it would fail
        report["allreduce"] = time_allreduce(prepare, hvd.size())
    return hvd.rank() == 0


def diagnose(ranks: list[dict]) -> list[Finding]:
    checks = check_launch, check_gpus, check_versions, check_data, check_cores, check_stragglers
    return [found for check in checks for found in check(ranks)]


def show(report: dict, wants_json: bool) -> None:
    """Bypasses sys.stdout, which is redirected to keep the frameworks' messages out."""
    with open(1, "w", closefd=False) as stdout:
        stdout.write((as_json(report) if wants_json else render(report)) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("framework", choices=MODULES)
    add_probe_flags(parser)
    args = parser.parse_args()
    stage = ["importing the framework and Horovod"]
    report: dict = {"findings": []}

    def give_up() -> None:
        cause = f"After {args.timeout} s, a process on {HOST} was still {stage[-1]}."
        fix = "Look for a rank that never started, or a firewall. Or raise --timeout."
        report["findings"].append(Finding("error", "timeout", cause, fix))
        show(finished(report), args.json)
        os._exit(1)

    (watchdog := threading.Timer(args.timeout, give_up)).daemon = True
    watchdog.start()
    faulthandler.dump_traceback_later(args.timeout + 5, exit=True)  # if Python itself is stuck
    try:
        with contextlib.redirect_stdout(sys.stderr):
            speaks = examine(args, stage, report)
    except Exception as error:  # whatever it is, it is a finding
        text = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        cause = f"A process on {HOST} failed while {stage[-1]}: {text}"
        fix = "Fix other findings first, as they may cause this one. Then check the host's set-up."
        report["findings"].append(Finding("error", "failed", cause, fix))
        speaks = True
    if speaks:
        show(result := finished(report), args.json)
        sys.exit(not result["ok"])


if __name__ == "__main__":
    main()
