"""Runs an unedited training script in one rank, and prints its measurements as one line.

    python run_script.py SETTINGS SCRIPT [flags]

SETTINGS is a JSON object; see hvdbook/measure/trials.py.
"""

from __future__ import annotations

import faulthandler
import functools
import inspect
import json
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

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))

from hvdbook import marks
from hvdbook.envs.cores import cores_in_the_quota, usable_cores
from hvdbook.files import flush_text_files
from hvdbook.launcher_variables import (
    PLACEMENT_VARIABLE,
    RENDEZVOUS_VARIABLE,
    own_local_rank,
    own_rank,
)

MARK, METRICS = "hvdbook-measured ", "metrics.jsonl"
SAMPLE_SECONDS = 0.025
LOADERS = re.compile(r"/(torch/utils/data|mxnet/io|mxnet/gluon/data|tensorflow/python/data)/")
THREADED_LOADER = "/hvd_utils/images/loader.py"
TRAINING = re.compile(r"(?i)train|fit|epoch|main")
ASIDE = re.compile(r"(?i)(^|_)(eval\w*|val|validat\w+|test|score|save|summari[sz]e)(_|$)")


def isolate_rank() -> None:
    """Makes this process rank 0 of 1, on the GPU that this rank would have used."""
    local_rank = own_local_rank()
    shown = os.getenv("CUDA_VISIBLE_DEVICES")
    gpus = shown.split(",") if shown is not None else [str(n) for n in range(local_rank + 1)]
    for name in list(filter(RENDEZVOUS_VARIABLE.fullmatch, os.environ)):
        del os.environ[name]
    for name in list(filter(PLACEMENT_VARIABLE.fullmatch, os.environ)):
        os.environ[name] = "1" if name.endswith("SIZE") else "0"
    os.environ.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[local_rank % len(gpus)]


class Metrics:
    """The lines that this run adds to the metrics.jsonl that it opens, or to that in our folder."""

    def __init__(self, folder: Path | None):
        self.path, self.start, self.opened = folder and folder / METRICS, 0, False
        sys.addaudithook(self.notice)

    def notice(self, event: str, details: tuple) -> None:
        if event == "open" and not self.opened and os.path.basename(str(details[0])) == METRICS:
            path, _, flags = details
            if flags & (os.O_WRONLY | os.O_RDWR):
                self.path, self.opened = Path(path).absolute(), True
                self.start = 0 if flags & os.O_TRUNC else self.size()

    def size(self) -> int:
        try:
            return self.path.stat().st_size if self.path else 0
        except OSError:
            return 0

    def lines(self) -> list[str]:
        text = self.path.read_bytes()[self.start :] if self.path and self.size() else b""
        return text.decode("utf-8-sig", errors="replace").splitlines()


def stacks() -> dict[int, list[tuple[str, str, str]]]:
    """Each thread's file, line and function, innermost first.

    sys._current_frames() can crash Python 3.11 while PyTorch frees a returning function's tensors.
    """
    with open(os.memfd_create("stacks"), "w+b", buffering=0) as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        parts = re.split(r"(?m)^(?:Current t|T)hread 0x(\w+)", file.read().decode())
    frame = re.compile(r'File "(.*)", line (\d+) in (.*)')
    return {int(thread, 16): frame.findall(text) for thread, text in zip(parts[1::2], parts[2::2])}


@functools.cache
def loaders_in(script: str) -> set[str]:
    """The names of the script's generators, except training loops that yield their results."""
    codes, names = [compile(Path(script).read_bytes(), script, "exec")], set()
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        loop = TRAINING.search(code.co_name) and not re.search("batch|data|load", code.co_name)
        if code.co_flags & inspect.CO_GENERATOR and not loop:
            names.add(code.co_name)
    return names - {"<genexpr>"}


@functools.cache
def marked_lines(script: str, name: str) -> set[int]:
    places = marks.find(marks.read(Path(script))).get(name, [])
    return {line for place in places for line in place}


def activity(script: str) -> str:
    """What the script is doing at this moment: data, compute, or other."""
    threads, as_dumped = stacks(), script.encode("ascii", "backslashreplace").decode()
    main = threads.get(threading.main_thread().ident or 0, [])
    ours = [(int(line), name) for file, line, name in main if file == as_dumped]
    names = {name for _, name in ours}
    lines = {line for line, _ in ours}
    aside = any(ASIDE.search(name) and "train" not in name for name in names)
    ending = any(name == "end_epoch" for _, _, name in main)  # hvd_utils logs and saves there
    if not ours or aside or ending or lines & marked_lines(script, "untimed"):
        return "other"
    # MXNet queues the copy of a batch behind the previous step, which it is still computing.
    if any(name == "_sync_copyfrom" for _, _, name in main):
        return "compute"
    # Keras calls a generator from another thread.
    frames = [frame for stack in threads.values() for frame in stack]
    anywhere = [frame for frame in frames if frame[0] == as_dumped]
    fetching = (
        any(LOADERS.search(file) for file, _, _ in main)
        or any(file.endswith(THREADED_LOADER) and name == "__iter__" for file, _, name in frames)
        or names & {"__getitem__", "__next__"}
        or {int(line) for _, line, _ in anywhere} & marked_lines(script, "data")
        or {name for _, _, name in anywhere} & loaders_in(script)
    )
    return "data" if fetching else "compute"


def watch(script: str, metrics: Metrics, epochs: dict, done: threading.Event) -> None:
    """Samples the script's activity, and adds up the seconds of each activity per epoch."""
    before = time.perf_counter()
    while not done.wait(SAMPLE_SECONDS):
        now = time.perf_counter()
        epochs[metrics.size()][activity(script)] += now - before
        before = now


def speeds(lines: list[str]) -> list[list]:
    """Images per second and steps done, from each line that has images_per_second."""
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
    rank, cores = own_rank(), sorted(os.sched_getaffinity(0))
    share = max(usable_cores() // settings["sharing"], 1)  # our launchers bind no rank
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(share))
    if apart := settings["apart"]:
        isolate_rank()
    folder = Path(settings["folder"], str(rank * apart)) if settings["folder"] else None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    metrics, done = Metrics(folder), threading.Event()
    epochs: dict[int, Counter] = defaultdict(Counter)
    watcher = threading.Thread(target=watch, args=(script, metrics, epochs, done), daemon=True)
    if settings["watch"]:
        watcher.start()

    sys.argv = [script, *flags, *(["--output-dir", str(folder)] if folder else [])]
    sys.path[0] = os.path.dirname(script)
    try:
        _alive = runpy.run_path(script, run_name="__main__")  # with the files that it left open
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        done.set()
        flush_text_files()
        lines, end = metrics.lines() if apart or rank == 0 else [], metrics.size()
        if folder and (apart or rank == 0):  # on a remote host, no other process could remove it
            shutil.rmtree(folder, ignore_errors=True)
    if settings["watch"]:
        watcher.join()

    # Count only the time between the first and last lines, to skip start-up and the first epoch.
    whole = [seconds for size, seconds in epochs.items() if metrics.start < size < end]
    report = {
        "rank": rank,
        "host": os.uname().nodename,
        "cores": cores,
        "quota": cores_in_the_quota(),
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
