"""Checks a job's ranks before a long run: where they sit, how they talk, and what is amiss.

This one file is all that it takes, under any launcher and on any Horovod:

    srun --mpi=pmix python doctor.py pytorch --data-dir /data/imagenet
    mpirun -np 8 python doctor.py tensorflow

Rank 0 prints a table and its findings. The exit status is 1 if one of them is an error.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import faulthandler
import importlib
import json
import os
import platform
import re
import statistics
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

MODULES = {"mxnet": "mxnet", "pytorch": "torch", "tensorflow": "tensorflow"}
COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "HOROVOD_SIZE")
HOST = os.uname().nodename
LATE_SECONDS, SLOW_FACTOR = 10, 3  # what makes a straggler
READ_SECONDS, READ_BYTES, READ_FILES = 3, 256_000_000, 1000  # a rank stops at the first of these
LARGE_BYTES = 16_000_000  # of the tensor that measures bandwidth
Finding = dict[str, str]


def finding(level: str, name: str, cause: str, cure: str) -> Finding:
    """The level is error, warning or note."""
    return {"level": level, "name": name, "cause": cause, "cure": cure}


# ---- What one rank can see ----
def visible_gpus() -> tuple[list[dict[str, str]], str]:
    """From the driver, whatever the framework was built for; and why there are none, if so."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], "there is no NVIDIA driver"
    count, device, gpus = ctypes.c_int(), ctypes.c_int(), []
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return [], "the driver shows none" if code == 100 else f"the driver gives error {code}"
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid  # v2 knows MIG
    for number in range(count.value):
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), number)
        cuda.cuDeviceGetName(name, 256, device)
        get_uuid(uuid, device)
        gpus.append({"name": name.value.decode(errors="replace"), "uuid": uuid.raw.hex()})
    return gpus, "" if gpus else "the driver shows none"


def framework_has_gpus(name: str, framework: Any) -> bool:
    if name == "tensorflow":
        return bool(framework.config.list_physical_devices("GPU"))
    return bool(framework.context.num_gpus() if name == "mxnet" else framework.cuda.is_available())


def physical_cores(cpus: Iterable[int]) -> int:
    """The two threads of a core are two CPUs to Linux."""
    siblings = set()
    for cpu in cpus:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings.add(path.read_text() if path.exists() else cpu)
    return len(siblings)


def work_rate() -> float:
    """Rounds of plain arithmetic a second, on whatever share of a core this rank gets."""
    started, rounds = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 1:
        rounds += sum(range(10_000)) > 0
    return rounds / seconds


def files_under(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    if not top.is_dir():
        yield top
        return
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def read_some(top: Path, result: dict) -> None:
    started = time.perf_counter()
    try:
        for path in islice(files_under(top), READ_FILES):
            with path.open("rb", buffering=0) as file:
                with contextlib.suppress(OSError):  # the disk's speed is wanted, not the cache's
                    os.posix_fadvise(file.fileno(), 0, READ_BYTES, os.POSIX_FADV_DONTNEED)
                while chunk := file.read(2**20):
                    result["bytes"] += len(chunk)
                    if result["bytes"] > READ_BYTES or time.perf_counter() > started + READ_SECONDS:
                        return
    except OSError as error:
        result["error"] = str(error)


def measure_reading(top: Path) -> dict:
    """In a thread, as a dead mount never answers."""
    result: dict = {"bytes": 0, "error": None}
    reader = threading.Thread(target=read_some, args=(top, result), daemon=True)
    started = time.perf_counter()
    reader.start()
    reader.join(READ_SECONDS + LATE_SECONDS)
    seconds = time.perf_counter() - started
    if reader.is_alive():
        result["error"] = f"{top} gave no answer in {seconds:.0f} s"
    elif not (result["bytes"] or result["error"]):
        result["error"] = f"{top} holds no data"
    return {**result, "seconds": seconds, "mb_per_second": result["bytes"] / seconds / 1e6}


def summing(name: str, framework: Any, hvd: Any, gpu: int | None) -> Callable[[int], Callable]:
    """For a length, a call that sums a tensor of ones over the ranks and waits for the result."""
    if name == "tensorflow":
        gpus = framework.config.list_physical_devices("GPU")
        framework.config.set_visible_devices([] if gpu is None else gpus[gpu], "GPU")
    elif name == "pytorch" and gpu is not None:
        framework.cuda.set_device(gpu)

    def prepare(length: int) -> Callable[[], float]:
        if name == "mxnet":
            ones = framework.nd.ones(length, framework.cpu() if gpu is None else framework.gpu(gpu))
        elif name == "pytorch":
            ones = framework.ones(length, device="cpu" if gpu is None else "cuda")
        else:
            ones = framework.ones(length)

        def once() -> float:
            total = hvd.allreduce(ones, op=hvd.Sum, name=f"ones{length}")[-1]
            return float(total.asscalar() if name == "mxnet" else total)

        return once

    return prepare


def median_seconds(once: Callable[[], float], rounds: int, size: int) -> float:
    seconds = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        if (total := once()) != size:
            raise ArithmeticError(f"the sum of {size} ones came out as {total}")
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])  # the first round makes the connections


def built_for(name: str) -> str | None:
    """The version of the framework that Horovod was compiled against."""
    metadata = Path(str(importlib.import_module("horovod").__file__)).with_name("metadata.json")
    return json.loads(metadata.read_text()).get(name) if metadata.exists() else None


def release(version: str) -> list[str]:
    """Without what a packager adds, as in 2.1.0.post102 or 2.14.1+cu130."""
    return re.findall(r"\d+", version)[:3]


def examine(args: argparse.Namespace, stage: list[str], report: dict) -> bool:
    """Fills in the report as it goes. Returns whether this rank is the one to print it."""
    # Gloo would abort after 30 s, before a late rank could be named.
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(args.timeout + 10)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    asked = os.getenv("OMP_NUM_THREADS", "").partition(",")[0].strip()
    framework = importlib.import_module(MODULES[args.framework])
    if (built := built_for(args.framework)) and release(built) != release(framework.__version__):
        cause = f"On {HOST}, Horovod was built for {args.framework} {built}"
        cure = f"Go back to {built}, or build Horovod again: hvdbook setup {args.framework} --force"
        cause += f", and {framework.__version__} is installed."
        report["findings"].append(finding("error", "framework-version", cause, cure))
        return True
    hvd = importlib.import_module(f"horovod.{MODULES[args.framework]}")
    if not hasattr(hvd, "init"):  # horovod.torch only warns
        raise ImportError(f"Horovod was built without {args.framework}")

    stage.append("waiting for the other ranks in hvd.init()")
    arrived = time.perf_counter()
    hvd.init()
    waited = time.perf_counter() - arrived

    stage.append("looking at its devices and data")
    gpus, trouble = ([], "") if args.no_cuda else visible_gpus()
    if gpus and hvd.cuda_built() and not framework_has_gpus(args.framework, framework):
        gpus, trouble = [], f"the driver shows {len(gpus)}, but {args.framework} can use none"
    number = hvd.local_rank() % len(gpus) if gpus else None  # as the skeletons choose
    gpu = number if hvd.cuda_built() else None
    mine, host_cores = sorted(os.sched_getaffinity(0)), os.cpu_count() or 1
    share = max(min(host_cores // hvd.local_size(), len(mine)), 1)
    versions = {"python": platform.python_version(), args.framework: framework.__version__}
    me = {
        "host": HOST,
        "rank": hvd.rank(),
        "local_rank": hvd.local_rank(),
        "device": "CPU" if gpu is None else f"GPU {gpu} ({gpus[gpu]['name']})",
        "gpu": None if number is None else gpus[number]["uuid"],
        "gpu_trouble": trouble,
        "threads": int(asked) if asked.isdecimal() else share,
        "threads_set": asked.isdecimal(),
        "usable_cores": mine,
        "host_cores": host_cores,
        "on_one_core": physical_cores(mine) == 1 < physical_cores(range(host_cores)),
        "started": max(int(os.getenv(name) or 1) for name in COUNTS),
        "versions": {**versions, "horovod": sys.modules["horovod"].__version__},
        "built_with": [n for n in ("MPI", "Gloo", "CUDA", "NCCL") if is_built(hvd, n)],
        "waited_seconds": waited,
        "work_per_second": work_rate(),
        "data": args.data_dir and measure_reading(args.data_dir),
    }
    prepare = summing(args.framework, framework, hvd, gpu)

    stage.append("exchanging tensors with the other ranks")
    # TensorFlow would send this through NCCL, which is yet to be judged.
    with framework.device("CPU") if args.framework == "tensorflow" else contextlib.nullcontext():
        ranks = hvd.allgather_object(me, name="ranks")
    controller = "MPI" if hvd.mpi_enabled() else "Gloo"
    on_cpu = os.getenv("HOROVOD_CPU_OPERATIONS", controller).upper().replace("GLOO", "Gloo")
    transport = "NCCL" if gpu is not None and hvd.nccl_built() else on_cpu
    report.update(ranks=ranks, findings=diagnose(ranks))
    report["using"] = {"controller": controller, "allreduce": transport}

    stage.append("timing the allreduce")
    errors = {found["name"] for found in report["findings"] if found["level"] == "error"}
    if hvd.size() > 1 and not errors & {"shared-gpu", "no-gpu"}:  # on those it could only fail
        small = median_seconds(prepare(1), 50, hvd.size())
        large = median_seconds(prepare(LARGE_BYTES // 4), 5, hvd.size())
        speed = LARGE_BYTES / large / 1e6
        report["allreduce"] = {"latency_ms": small * 1e3, "mb_per_second": speed}
    return hvd.rank() == 0


def is_built(hvd: Any, part: str) -> bool:
    return bool(getattr(hvd, f"{part.lower()}_built")())


# ---- What follows from all ranks' facts ----
def grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list]:
    groups: dict[Any, list] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def listed(items: Iterable[object]) -> str:
    names = list(dict.fromkeys(map(str, items)))
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def named(ranks: list[dict]) -> str:
    numbers, hosts = (listed(rank[key] for rank in ranks) for key in ("rank", "host"))
    return f"rank{'s' * (len(ranks) > 1)} {numbers} on {hosts}"


def check_launch(ranks: list[dict]) -> Iterator[Finding]:
    if len(ranks) == 1 and (started := ranks[0]["started"]) > 1:
        cause = f"{started} processes were started, and each is rank 0 of 1: it would train alone."
        cure = "Launch with horovodrun; or, if Horovod has MPI, with its mpirun or srun --mpi=pmix."
        yield finding("error", "alone", cause, cure)


def check_gpus(ranks: list[dict]) -> Iterator[Finding]:
    seated = [rank for rank in ranks if rank["gpu"]]
    for group in grouped(((rank["host"], rank["gpu"]), rank) for rank in seated).values():
        if len(group) > 1:
            real = "CUDA" in group[0]["built_with"]
            cause = f"One GPU {'is' if real else 'would be'} shared by {named(group)}."
            cure = "Start no more ranks on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES."
            yield finding("error" if real else "warning", "shared-gpu", cause, cure)
    if lacking := [rank for rank in seated if "NCCL" not in rank["built_with"]]:
        cuda = "CUDA" in lacking[0]["built_with"]
        effect = "gradients go through the CPU" if cuda else "the scripts train on the CPU"
        cause = f"There is a GPU for {named(lacking)}, but Horovod has no NCCL, so {effect}."
        cure = "Build it with `hvdbook setup FRAMEWORK --gpu`, or HOROVOD_GPU_OPERATIONS=NCCL."
        yield finding("warning", "no-nccl", cause, cure)
    bare = [r for r in ranks if not r["gpu"] and r["gpu_trouble"]]
    for trouble, group in grouped((rank["gpu_trouble"], rank) for rank in bare).items():
        if seated or "CUDA" in group[0]["built_with"]:
            cause = f"There is no GPU for {named(group)}: {trouble}."
            cure = "Ask the scheduler for GPUs, and check the driver's version. Or pass --no-cuda."
            yield finding("error", "no-gpu", cause, cure)


def check_versions(ranks: list[dict]) -> Iterator[Finding]:
    for name in ranks[0]["versions"]:
        groups = grouped((rank["versions"].get(name), rank) for rank in ranks)
        if len(groups) > 1:
            where = "; ".join(f"{version} for {named(group)}" for version, group in groups.items())
            cure = "Use one environment on all hosts: on a shared disk, or set up alike on each."
            level = "warning" if name == "python" else "error"
            yield finding(level, "versions-differ", f"The version of {name} is {where}.", cure)


def check_cores(ranks: list[dict]) -> Iterator[Finding]:
    crowded, unset = [], []
    for host, group in grouped((rank["host"], rank) for rank in ranks).items():
        cores = len({core for rank in group for core in rank["usable_cores"]})
        if (threads := sum(rank["threads"] for rank in group)) > cores:
            crowded.append(((threads, cores, cores // len(group)), host))
        elif sum(len(r["usable_cores"]) * (not r["threads_set"]) for r in group) > cores:
            unset.append(cores // len(group))
    for (threads, cores, share), hosts in grouped(crowded).items():
        cause = f"On {listed(hosts)} the ranks run {threads} threads on {cores} core(s)."
        cure = f"Set OMP_NUM_THREADS={share or 1}{'' if share else ', and start fewer ranks'}."
        yield finding("warning", "too-many-threads", cause, cure)
    if unset:
        cause = "OMP_NUM_THREADS is not set. The cookbook's scripts share out the cores; in others "
        cause += "each rank starts a thread on every core."
        cure = f"For those, set OMP_NUM_THREADS={min(unset)}."
        yield finding("note", "threads-unset", cause, cure)
    if bound := [r for r in ranks if r["on_one_core"]]:
        cause = f"One core is all that {named(bound)} may use, for the model, the data and Horovod."
        cure = "Give mpirun --bind-to none, or give srun --cpus-per-task."
        yield finding("warning", "bound", cause, cure)


def check_stragglers(ranks: list[dict]) -> Iterator[Finding]:
    """Every step waits for the slowest rank."""
    longest = max(rank["waited_seconds"] for rank in ranks)
    if late := [rank for rank in ranks if longest - rank["waited_seconds"] > LATE_SECONDS]:
        cause = f"The first rank waited {longest:.0f} s for {named(late)} to start."
        cure = "Look there for a slow disk or login script. Under Gloo, 30 s would end a job."
        yield finding("warning", "straggler", cause, cure)
    fastest = max(rank["work_per_second"] for rank in ranks)
    if slow := [rank for rank in ranks if rank["work_per_second"] * SLOW_FACTOR < fastest]:
        factor = fastest / max(min(rank["work_per_second"] for rank in slow), 1)
        cause = f"The fastest rank computes {factor:.0f} times as fast as {named(slow)}."
        yield finding("warning", "straggler", cause, "Look there for other work on the same cores.")
    read = [rank for rank in ranks if rank["data"] and not rank["data"]["error"]]
    best = max((rank["data"]["mb_per_second"] for rank in read), default=0)
    # A read of under a second says too little.
    timed = [rank for rank in read if rank["data"]["seconds"] > 1]
    if slow := [rank for rank in timed if rank["data"]["mb_per_second"] * SLOW_FACTOR < best]:
        worst = min(rank["data"]["mb_per_second"] for rank in slow)
        cause = f"The data comes at {worst:.1f} MB/s to {named(slow)}, and at {best:.1f} to others."
        yield finding("warning", "straggler", cause, "Copy the data to a local disk there.")


def check_data(ranks: list[dict]) -> Iterator[Finding]:
    for error, group in grouped((r["data"]["error"], r) for r in ranks if r["data"]).items():
        if error:
            cause = f"The data cannot be read by {named(group)}: {error}."
            yield finding("error", "data-missing", cause, "Copy or mount it there, at that path.")


def diagnose(ranks: list[dict]) -> list[Finding]:
    checks = check_launch, check_gpus, check_versions, check_data, check_cores, check_stragglers
    return [found for check in checks for found in check(ranks)]


# ---- The report ----
def table(ranks: list[dict]) -> Iterator[str]:
    rows = [["host", "rank", "local rank", "device", "threads", "cores"]]
    rows[0] += ["read MB/s"] * bool(ranks[0]["data"])
    for rank in ranks:
        row = [str(rank[key]) for key in ("host", "rank", "local_rank", "device", "threads")]
        row.append(f"{len(rank['usable_cores'])} of {rank['host_cores']}")
        if data := rank["data"]:
            row.append("-" if data["error"] else f"{data['mb_per_second']:.1f}")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def finished(report: dict) -> dict:
    """With every key, and the errors first."""
    findings = sorted(report["findings"], key=lambda f: "ewn".index(f["level"][0]))
    ok = all(found["level"] != "error" for found in findings)
    return {"ranks": [], "using": None, "allreduce": None, **report, "findings": findings, "ok": ok}


def wrapped(label: str, text: str) -> list[str]:
    options: dict = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(label + text, 100, subsequent_indent=" " * len(label), **options)


def render(report: dict) -> str:
    lines = []
    if ranks := report["ranks"]:
        versions = ", ".join(f"{name} {number}" for name, number in ranks[0]["versions"].items())
        lines += [*table(ranks), "", f"Versions    {versions}"]
        lines.append(f"Built with  {', '.join(ranks[0]['built_with'])}")
        lines.append(
            "Using       {controller} to coordinate, {allreduce} for allreduce".format(
                **report["using"]
            )
        )
        if speed := report["allreduce"]:
            text = "{latency_ms:.2f} ms for one number, {mb_per_second:.0f} MB/s".format(**speed)
            lines.append(f"Allreduce   {text} for {LARGE_BYTES // 10**6} MB")
        lines.append("")
    for found in report["findings"]:
        lines += [f"{found['level'].upper()} {found['name']}"]
        lines += [*wrapped("  Cause: ", found["cause"]), *wrapped("  Cure:  ", found["cure"]), ""]
    count = [found["level"] for found in report["findings"]].count
    return "\n".join([*lines, f"{count('error')} error(s), {count('warning')} warning(s)."])


def show(report: dict, as_json: bool) -> None:
    """Past sys.stdout, which is turned aside while the frameworks chatter."""
    with open(1, "w", closefd=False) as stdout:
        stdout.write((json.dumps(report) if as_json else render(report)) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("framework", choices=MODULES)
    add("--data-dir", type=Path, help="a folder or a file that each rank reads some of")
    add("--no-cuda", action="store_true", help="ignore the GPUs")
    add("--timeout", type=int, default=120, help="seconds after which it gives up (120)")
    add("--json", action="store_true", help="print the report as one line of JSON")
    args = parser.parse_args()
    if not 0 < args.timeout <= 86400:
        parser.error("--timeout must be from 1 to 86400")
    stage = ["importing the framework and Horovod"]
    report: dict = {"findings": []}

    def give_up() -> None:
        cause = f"After {args.timeout} s, a process on {HOST} was still {stage[-1]}."
        cure = "Look for a rank that never started, or a firewall. Or raise --timeout."
        report["findings"].append(finding("error", "timeout", cause, cure))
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
        cure = "If another finding names a cause, this is its echo. Else check that host's set-up."
        report["findings"].append(finding("error", "failed", cause, cure))
        speaks = True
    if speaks:
        show(result := finished(report), args.json)
        sys.exit(not result["ok"])  # the others exit with 0, or this one might be stopped unheard


if __name__ == "__main__":
    main()
