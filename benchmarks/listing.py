"""Time and memory at the start of an ImageNet script, for 128,000 and 1,280,000 names.

    python3 -m benchmarks.listing pytorch_imagenet

Two ranks do what the script does before its first image: rank 0 lists the folder, both get the
list, and both plan an epoch. The files are empty, and are in the system's temporary folder.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

COUNTS, CLASSES = (128_000, 1_280_000), 1000
FIGURES = ("seconds", "peak MB, rank 0", "peak MB, rank 1")


def make_folder(folder: Path, count: int) -> None:
    """Uses names as long as ImageNet's, and hard links to save inodes."""
    for label in range(CLASSES):
        (home := folder / f"n{label:08}").mkdir(parents=True)
        (first := home / f"{home.name}_0.JPEG").touch()
        for number in range(1, count // CLASSES):
            os.link(first, home / f"{home.name}_{number:05}.JPEG")


def megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def probe(path: Path) -> None:
    """Runs on each rank, with the script's flags as its own."""
    sys.path.append(str(path.parent))
    script = importlib.import_module(path.stem)
    args = script.parse_args()
    script.hvd.init()
    script.hvd.allgather_object(None)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of the imports
    before, started = megabytes("VmRSS"), time.perf_counter()
    training = script.load_data(args).training
    script.ShardSampler(len(training), args.batch_size, args.seed).set_epoch(0)
    peaks = script.hvd.allgather_object(megabytes("VmHWM") - before)
    if script.hvd.rank() == 0:
        print(f"result {json.dumps([time.perf_counter() - started, *peaks])}")


def main() -> None:
    from hvdbook.content.catalog import find_example  # not on the ranks' path

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", metavar="NAME", help="an ImageNet example")
    parser.add_argument("--pairs", type=int, default=3, help="number of pairs of runs")
    args = parser.parse_args()
    scripts = [find_example(name) for name in args.names]
    with tempfile.TemporaryDirectory() as root:
        for count in (CLASSES, *COUNTS):
            make_folder(Path(root, str(count)), count)

        def measure(path: Path, framework: str, count: int) -> list[float]:
            command = [sys.executable, "-m", "hvdbook", "run", __file__, "--framework", framework]
            command += [f"--train-dir={root}/{count}", f"--val-dir={root}/{CLASSES}"]
            env = {**os.environ, "PROBE": str(path)}
            output = subprocess.check_output(command, env=env, text=True, timeout=1800)
            return json.loads(re.findall(r"result (.*)", output)[0])

        for script in scripts:
            pairs = [
                [measure(script.path, script.framework, count) for count in COUNTS]
                for _ in range(args.pairs)
            ]
            print(f"{script.path.stem:18}{COUNTS[0]:>10,}{COUNTS[1]:>12,}   ratio (medians)")
            for index, figure in enumerate(FIGURES):
                small, large = (median(pair[size][index] for pair in pairs) for size in (0, 1))
                ratio = median(pair[1][index] / pair[0][index] for pair in pairs)
                print(f"  {figure:16}{small:10.2f}{large:12.2f}{ratio:8.1f}", flush=True)


if __name__ == "__main__":
    probe(Path(os.environ["PROBE"])) if "PROBE" in os.environ else main()
