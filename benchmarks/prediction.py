"""`hvdbook predict`, against real allreduces on 2, 4 and 8 ranks of this machine.

    python3 -m benchmarks.prediction [CASE...] [--rounds 5]

A rank sleeps where a GPU would compute, so eight ranks fit on two cores. Each connection is
throttled to the speed of a slow network. The model gets only what was measured on two ranks.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

SIZES = (2, 4, 8)
LINK_BYTES_A_SECOND, SO_MAX_PACING_RATE = 25_000_000, 47
CASES = {"large": (200, 4.0), "small": (10, 0.001)}  # a step's ms, and the gradients' MB


def slow_down_connections() -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it is no socket
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as link:
                    link.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, LINK_BYTES_A_SECOND)


def probe() -> None:
    """Runs on each rank."""
    import horovod.mxnet as hvd
    import mxnet as mx

    def step_ms(compute_ms: float, megabytes: float, steps: int) -> float:
        gradients, times = mx.nd.zeros(max(int(megabytes * 1e6 / 4), 1)), []
        for _ in range(steps + 1):
            started = time.perf_counter()
            time.sleep(compute_ms / 1e3)
            hvd.allreduce_(gradients, name=f"{megabytes}").wait_to_read()
            times.append(1e3 * (time.perf_counter() - started))
        return median(times[1:])

    hvd.init()
    slow_down_connections()
    result = {name: step_ms(ms, mb, 1500 // ms) for name, (ms, mb) in CASES.items()}
    if hvd.size() == 2:  # as the doctor would, with this cycle time
        result.update(latency_ms=step_ms(0, 0, 50), mb_per_second=16e3 / step_ms(0, 16, 2))
    if hvd.rank() == 0:
        print(f"result {json.dumps(result)}", flush=True)


def bench(args: argparse.Namespace, folder: Path) -> None:
    from hvdbook.measure import trials
    from hvdbook.measure.prediction import Model
    from hvdbook.measure.scaling_report import spread, table, with_range

    runs: dict[int, dict[int, dict]] = {ranks: {} for ranks in SIZES}
    for number, ranks in trials.interleaved(SIZES, args.rounds):
        command = [sys.executable, "-m", "hvdbook", "run", __file__, "-np", str(ranks)]
        env = {**os.environ, "PROBE": "1", "OMP_NUM_THREADS": "1", "HOROVOD_CYCLE_TIME": "0"}
        env["HOROVOD_SHARED_MEMORY"] = "0"  # these ranks stand for hosts
        output = subprocess.check_output(command, env=env, text=True, timeout=1800)
        runs[ranks][number] = json.loads(re.findall(r"result (.*)", output)[0])
    (folder / "runs.json").write_text(json.dumps(runs))
    links = [(run["latency_ms"], run["mb_per_second"]) for run in runs[2].values()]
    lines = [["case", "ranks", "predicted efficiency", "measured efficiency"]]
    for name in args.names or CASES:
        for ranks in SIZES:
            predicted = spread(Model(*CASES[name], *link).efficiency(ranks) for link in links)
            real = spread(CASES[name][0] / run[name] for run in runs[ranks].values())
            lines.append([name, str(ranks), with_range(predicted, ".0%"), with_range(real, ".0%")])
    print(table(lines, left=1))
    print("On two ranks: {:.2f} ms, {:.1f} MB/s".format(*map(median, zip(*links))))


if __name__ == "__main__" and "PROBE" in os.environ:
    probe()
elif __name__ == "__main__":
    from benchmarks.common import main_with  # not on the ranks' path

    main_with(bench, __doc__, list(CASES))
