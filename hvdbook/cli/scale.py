"""hvdbook scale"""

from __future__ import annotations

import argparse
from pathlib import Path

from hvdbook.cli.common import Command
from hvdbook.cli.flags import add_hosts, add_overrides, add_use_env, positive, sizes
from hvdbook.content import catalog
from hvdbook.launch import launcher
from hvdbook.measure import scaling

USAGE = "NAME [--ranks 1,2,4] [-H HOSTS] [--mpi] [script's flags]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="a script that `list` shows, or a path")
    default = "default: 1,2,4, or 1,2 with fewer than 4 cores; with -H, doubling up to all slots"
    add("--ranks", "-np", type=sizes, default=[], metavar="N,N", help=f"job sizes ({default})")
    add("--rounds", type=positive, default=3, metavar="N", help="runs of each size (default: 3)")
    add_hosts(add)
    add("--output-dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add_overrides(add)
    add_use_env(add)


def scale(args: argparse.Namespace) -> int:
    """Measure how a script's speed scales with the number of ranks.

    Runs the script at each job size, for several rounds. Then reports images per second, scaling
    efficiency and a breakdown of the step time, as a table, a plot and JSON. Flags that are not
    listed below are passed to the script.

    Your own script must write images_per_second, summed over all ranks, to a metrics.jsonl file.

    examples:
      hvdbook scale pytorch_mnist --no-cuda
      hvdbook scale keras_imagenet --synthetic --ranks 1,4,8 -H node1:4,node2:4
      hvdbook scale ./train.py --ranks 1,2,4 --rounds 5 --batch-size 128
    """
    job = launcher.Job(
        catalog.find_script(args.name, args.framework),
        args.passed_on,
        ranks=1,
        hosts=args.hosts,
        mpi=args.mpi,
        interfaces=args.interfaces,
        launcher=args.launch_with,
        use_env=args.use_env,
    )
    return scaling.scale(job, args.ranks, args.rounds, args.output_dir)


SCALE = Command("scale", scale, add_flags, USAGE, passes_on=True)
