"""Runs an unedited training script in one rank, and prints a line of what there is to measure.

    python measured.py SETTINGS SCRIPT [flags]

SETTINGS is a JSON object; see hvdbook/trials.py. This file uses the standard library alone.
"""

from __future__ import annotations

import inspect
import json
import linecache
import os
import re
import resource
import runpy
import shutil
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import FrameType

MARK, METRICS = "hvdbook-measured ", "metrics.jsonl"
RANK = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
LOCAL_RANK = ("HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "LOCAL_RANK")
OF_A_LAUNCHER = re.compile(
    r"HOROVOD_((LOCAL_|CROSS_)?(RANK|SIZE)|GLOO_RENDEZVOUS_\w+)|(OMPI|PMIX?|MPI)_\w+"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|SLURM_STEP_\w*TASKS\w*"
)
SAMPLE_SECONDS = 0.01
LOADERS = re.compile(r"/(torch/utils/data|mxnet/io|mxnet/gluon/data|tensorflow/python/data)/")
NOT_TRAINING = re.compile(r"(?i)(^|_)(eval\w*|val|validat\w+|test|score|save|summari[sz]e)(_|$)")


def number(names: tuple[str, ...]) -> int:
    return int(next(filter(None, map(os.getenv, names)), 0))


def part_from_the_others() -> None:
    """Be rank 0 of 1, with the GPU that this rank would have had."""
    seat = number(LOCAL_RANK)
    shown = os.getenv("CUDA_VISIBLE_DEVICES")
    gpus = shown.split(",") if shown is not None else [str(n) for n in range(seat + 1)]
    for name in list(filter(OF_A_LAUNCHER.fullmatch, os.environ)):
        del os.environ[name]
    os.environ.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[seat % len(gpus)]


class Metrics:
    """The lines that this run adds to a metrics.jsonl: in our folder, or wherever it opens one."""

    def __init__(self, folder: Path | None):
        self.path, self.start = folder and folder / METRICS, 0
        if folder is None:
            sys.addaudithook(self.notice)

    def notice(self, event: str, details: tuple) -> None:
        if event == "open" and self.path is None and str(details[0]).endswith(METRICS):
            path, _, flags = details
            if flags & (os.O_WRONLY | os.O_RDWR):
                self.path = Path(path).absolute()
                self.start = 0 if flags & os.O_TRUNC else self.size()

    def size(self) -> int:
        return self.path.stat().st_size if self.path and self.path.exists() else 0

    def lines(self) -> list[str]:
        text = self.path.read_bytes()[self.start :] if self.path and self.size() else b""
        return text.decode("utf-8-sig", errors="replace").splitlines()


def stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_generator(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"


def activity(script: str) -> str:
    """What the script is doing at this moment: data, compute, or other."""
    stacks = {thread: stack(frame) for thread, frame in sys._current_frames().items()}
    main = stacks[threading.main_thread().ident or 0]
    ours = [frame for frame in main if frame.f_code.co_filename == script]
    if not ours or any(NOT_TRAINING.search(frame.f_code.co_name) for frame in ours):
        return "other"
    line = linecache.getline(script, ours[0].f_lineno or 0)
    fetching = (
        any(LOADERS.search(frame.f_code.co_filename) for frame in main)
        or any(frame.f_code.co_name in ("__getitem__", "__next__") for frame in ours)
        or ("[batch]" in line and "model(" not in line)
        # Keras calls a generator from another thread.
        or any(
            f.f_code.co_filename == script and is_generator(f) for s in stacks.values() for f in s
        )
    )
    return "data" if fetching else "compute"


def watch(script: str, metrics: Metrics, epochs: dict, done: threading.Event) -> None:
    """Adds up the seconds of each activity, epoch by epoch, from a look every now and then."""
    before = time.perf_counter()
    while not done.wait(SAMPLE_SECONDS):
        now = time.perf_counter()
        epochs[metrics.size()][activity(script)] += now - before
        before = now


def speeds(lines: list[str]) -> list[list]:
    """Images a second, and steps done, from each line that has the first."""
    found = []
    for line in lines:
        try:
            entry = json.loads(line)
            found.append([float(entry["images_per_second"]), entry.get("step")])
        except (ValueError, KeyError, TypeError):
            continue
    return found


def main() -> None:
    settings, script, flags = json.loads(sys.argv[1]), os.path.abspath(sys.argv[2]), sys.argv[3:]
    rank, cores = number(RANK), sorted(os.sched_getaffinity(0))
    share = min((os.cpu_count() or 1) // settings["sharing"], len(cores))
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(share, 1)))
    if apart := settings["apart"]:
        part_from_the_others()
    folder = Path(settings["folder"], str(rank * apart)) if settings["folder"] else None
    metrics, done = Metrics(folder), threading.Event()
    epochs: dict[int, Counter] = defaultdict(Counter)
    watcher = threading.Thread(target=watch, args=(script, metrics, epochs, done), daemon=True)
    if settings["watch"]:
        watcher.start()

    sys.argv = [script, *flags, *(["--output-dir", str(folder)] if folder else [])]
    sys.path[0] = os.path.dirname(script)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        done.set()
        lines, end = metrics.lines() if apart or rank == 0 else [], metrics.size()
        if folder and (apart or rank == 0):  # on another host, nobody else could
            shutil.rmtree(folder, ignore_errors=True)
    if settings["watch"]:
        watcher.join()

    # Between the first line and the last: neither start-up nor the first epoch's warming up.
    whole = [seconds for size, seconds in epochs.items() if metrics.start < size < end]
    report = {
        "rank": rank,
        "host": os.uname().nodename,
        "cores": cores,
        "threads": threads,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "lines": len(lines),
        "speeds": speeds(lines),
        "seconds": sum(whole, Counter()),
    }
    sys.stdout.flush()
    os.write(1, f"\n{MARK}{json.dumps(report)}\n".encode())


if __name__ == "__main__":
    main()
