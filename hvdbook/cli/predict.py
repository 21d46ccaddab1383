"""hvdbook predict"""

from __future__ import annotations

import argparse

from hvdbook.cli.common import Command
from hvdbook.cli.flags import between, sizes
from hvdbook.measure import prediction
from hvdbook.measure.prediction import SIZES


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    amount: dict = {"type": between(1e-6, 1e9), "required": True, "metavar": "X"}
    add("--step-ms", **amount, help="the step time on one rank, as `scale` shows it")
    add("--gradient-mb", **amount, help="4 bytes per weight, or 2 with --fp16-allreduce")
    add("--latency-ms", **amount, help="the time to allreduce one number between two ranks")
    add("--mb-per-second", **amount, help="the bandwidth of a large allreduce between two ranks")
    hidden = (
        "the fraction of a step that can overlap with the allreduce: 0 on CPUs, up to 0.6 on GPUs "
        "(default: 0)"
    )
    add("--overlap", type=between(0, 1), default=0, metavar="X", help=hidden)
    add("--ranks", type=sizes, default=SIZES, metavar="N,N", help="job sizes (default: 8 to 512)")


def predict(args: argparse.Namespace) -> int:
    """Predict a job's efficiency on more ranks than you can try.

    Measure latency and bandwidth between two hosts, with Horovod's cycle time set to 0:
      HOROVOD_CYCLE_TIME=0 hvdbook doctor pytorch -H node1:1,node2:1

    example:
      hvdbook predict --step-ms 150 --gradient-mb 102 --latency-ms 0.2 --mb-per-second 1100
    """
    facts = args.step_ms, args.gradient_mb, args.latency_ms, args.mb_per_second, args.overlap
    print(prediction.render(prediction.Model(*facts), args.ranks))
    return 0


PREDICT = Command("predict", predict, add_flags)
