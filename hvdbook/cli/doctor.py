"""hvdbook doctor"""

from __future__ import annotations

import argparse

from hvdbook.cli.common import Command
from hvdbook.cli.flags import FRAMEWORK_HELP, add_placement, add_use_env
from hvdbook.content import catalog
from hvdbook.doctor import examination, standalone
from hvdbook.doctor.flags import add_probe_flags
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.launch import launcher


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("framework", nargs="?", choices=FRAMEWORKS, metavar="FRAMEWORK", help=FRAMEWORK_HELP)
    add_placement(add)
    add_use_env(add)
    add_probe_flags(parser)
    add("--probe", action="store_true", help="print the probe's source instead of starting a job")


def doctor(args: argparse.Namespace) -> int:
    """Check a machine or a cluster before a long job.

    Starts a real job, and prints each rank's host and device, the libraries that Horovod uses, and
    the allreduce's speed. Then lists the problems found, each with a cause and a fix. The exit
    status is 1 if any of them is an error.

    examples:
      hvdbook doctor pytorch
      hvdbook doctor tensorflow -np 8 -H node1:4,node2:4 --mpi --data-dir /data/imagenet
      hvdbook doctor --probe > doctor.py    # one file, for srun or mpirun on any Horovod
    """
    if args.probe:
        print(standalone.probe_source(), end="")
        return 0
    if not args.framework:
        args.parser.error(f"give a FRAMEWORK: {', '.join(FRAMEWORKS)}")
    flags = [args.framework, *["--no-cuda"] * args.no_cuda]
    flags += [f"--data-dir={args.data_dir}"] * bool(args.data_dir)
    script = catalog.Script(examination.PROBE, args.framework)
    job = launcher.Job(
        script,
        flags,
        args.ranks,
        args.hosts,
        args.mpi,
        interfaces=args.interfaces,
        use_env=args.use_env,
    )
    return examination.run(job, args.timeout, args.json)


DOCTOR = Command("doctor", doctor, add_flags, "FRAMEWORK [-np N] [-H HOSTS] [--mpi] [flags]")
