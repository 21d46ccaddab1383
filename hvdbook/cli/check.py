"""hvdbook check"""

from __future__ import annotations

import argparse
import json
import math
import shlex
import traceback
from functools import partial

from hvdbook.check.limits import Limits
from hvdbook.check.verdict import Verdict
from hvdbook.cli.common import Command
from hvdbook.cli.flags import add_overrides, add_use_env, positive
from hvdbook.content import catalog
from hvdbook.errors import UserError
from hvdbook.launch import launcher
from hvdbook.processes import in_a_child_that_outlives_a_kill

USAGE = "SCRIPT [-np N] [--against ORIGINAL] [--steps K] [--json] [script's flags]"
STEPS = 5000
SECONDS = 20
MOST_RANKS = 64


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="SCRIPT", help="a script's path, or an example's name from `list`")
    add("-np", dest="ranks", type=positive, default=2, metavar="N", help="processes (default: 2)")
    add("-H", dest="hosts", help="loopback HOST:SLOTS pairs (default: two imitated hosts)")
    add("--against", metavar="ORIGINAL", help="the script to run as the one process")
    flags = "ORIGINAL's flags, as in --against-flags='--lr 0.1' (default: the script's flags)"
    add("--against-flags", type=shlex.split, metavar="FLAGS", help=flags)
    add("--steps", type=positive, metavar="K", help=f"most steps to watch (default: {STEPS})")
    default = f"default: {SECONDS}, and no limit with --steps"
    add("--seconds", type=positive, metavar="S", help=f"seconds of training to watch ({default})")
    add(
        "--timeout",
        type=positive,
        default=120,
        metavar="S",
        help="seconds to wait for a step (default: 120)",
    )
    add("--json", action="store_true", help="print the report as one line of JSON")
    add("--mpi", action="store_true", help="launch with MPI instead of Gloo")
    add("--unprotected", action="store_true", help="let the script change real files")
    add_use_env(add)
    add_overrides(add)


def check(args: argparse.Namespace) -> int:
    """Check that a script's distributed training is correct.

    Runs the unedited script on this machine, and compares the ranks' weights, updates, learning
    rates, samples and files. Then it compares their gradients with those of one process. It takes
    about a minute, and leaves all files as they were. Flags other than those below go to the
    script, as does everything after `--`.

    The exit status is 0 if no error was found, 1 if the training has an error, and 2 if the
    script could not be checked.

    examples:
      hvdbook check train.py --no-cuda
      hvdbook check port.py --against original.py
      hvdbook check train.py -np 3 --steps 200 --json --data-dir data
    """
    if not 2 <= args.ranks <= MOST_RANKS:
        args.parser.error(f"-np must be from 2 to {MOST_RANKS}, since the check compares ranks")
    if args.steps == 1:
        args.parser.error("--steps must be at least 2, since a broadcast may follow step 1")
    if args.against_flags is not None and not args.against:
        args.parser.error("--against-flags needs --against")
    seconds = args.seconds or (math.inf if args.steps else SECONDS)
    limits = Limits(args.steps or STEPS, seconds, args.timeout, not args.unprotected)
    return in_a_child_that_outlives_a_kill(partial(report, args, limits))


def original_of(args: argparse.Namespace, job: launcher.Job) -> launcher.Job | None:
    if not args.against:
        return None
    script = catalog.find_script(args.against, args.framework)
    if script.framework != job.script.framework:
        raise UserError(
            f"--against compares two scripts of one framework, but {script.path.name} uses "
            f"{script.framework} and {job.script.path.name} uses {job.script.framework}."
        )
    flags = args.passed_on if args.against_flags is None else args.against_flags
    return launcher.Job(script, flags, ranks=1, mpi=args.mpi and not script.uses_torchrun)


def report(args: argparse.Namespace, limits: Limits) -> int:
    from hvdbook.check.examination import examine  # imported late, to keep start-up fast

    try:
        script = catalog.find_script(args.name, args.framework)
        job = launcher.Job(
            script, args.passed_on, args.ranks, args.hosts, args.mpi, launcher=args.launch_with
        )
        verdict = examine(job, limits, args.use_env, original_of(args, job))
    except Exception as error:  # status 1 must always mean a mistake in the training
        if not isinstance(error, (UserError, OSError)):
            traceback.print_exc()
        verdict = Verdict(args.ranks)
        verdict.add(
            "error",
            "failed",
            f"The check failed: {error}",
            "Fix this error, then run the check again.",
        )
    print(json.dumps(verdict.as_json()) if args.json else verdict.render())
    return verdict.status


CHECK = Command("check", check, add_flags, USAGE, passes_on=True)
