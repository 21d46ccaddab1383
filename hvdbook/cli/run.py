"""hvdbook run"""

from __future__ import annotations

import argparse
from pathlib import Path

from hvdbook.cli.common import Command, exec_in_place, program_name
from hvdbook.cli.flags import add_overrides, add_placement, add_use_env, positive
from hvdbook.content import catalog
from hvdbook.envs import extras
from hvdbook.envs.environments import Environment, UsersEnvironment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.lab import notebooks
from hvdbook.launch import launcher

USAGE = "NAME [-np N] [-H HOSTS] [--mpi] [script's flags]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="a name that `list` shows, or a path")
    add("-h", "--help", action="store_true", help="show this help message and exit")
    add_placement(add)
    add("--min-np", type=positive, metavar="N", help="elastic: minimum ranks (default: 1)")
    add("--hosts-from", type=Path, metavar="FILE", help="elastic: host list, reread every second")
    add_overrides(add)
    add_use_env(add)
    add("--timeline-filename", type=Path, metavar="FILE", help="save Horovod's timeline to FILE")


def run(args: argparse.Namespace) -> int:
    """Run an example or a notebook, or one of your own, under horovodrun.

    Prints the exact horovodrun command, runs it, and exits with the job's status. Flags that are
    not listed below are passed to the script unchanged, as is everything after `--`. With a NAME,
    --help shows the script's flags too. A notebook is saved, with its outputs, under runs/.

    A script that uses hvd.elastic.run is launched as an elastic job. A script that uses
    torch.distributed instead of Horovod is launched with torchrun. A script that starts its ranks
    through Ray or Spark is run with python, and gets -np as --num-proc. To choose the launcher
    yourself, pass --launch-with.

    If a rank keeps the others waiting, a warning names it after 60 s, and the job ends after 30
    minutes. To change these times, set HOROVOD_STALL_CHECK_TIME_SECONDS and
    HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.

    examples:
      hvdbook run pytorch_mnist --no-cuda
      hvdbook run keras_mnist -np 4 --epochs 2 --data-dir data/mnist
      hvdbook run collectives -np 3 --no-cuda
      hvdbook run pytorch_mnist --no-cuda --epochs 1 --timeline-filename timeline.json
      hvdbook run ./train.py -np 8 -H node1:4,node2:4
    """
    if args.help:
        args.parser.print_help()
        if not args.name:
            return 0
        return script_help(catalog.find_script(args.name, args.framework), args.use_env)
    if not args.name:
        args.parser.error("give a NAME: an example that `list` shows, or the path of a script")
    job = launcher.Job(
        catalog.find_script(args.name, args.framework),
        args.passed_on,
        args.ranks,
        hosts=args.hosts,
        mpi=args.mpi,
        min_ranks=args.min_np,
        hosts_file=args.hosts_from,
        interfaces=args.interfaces,
        timeline=args.timeline_filename,
        launcher=args.launch_with,
        use_env=args.use_env,
    )
    if isinstance(job.script, catalog.Notebook):
        job = notebooks.with_runner(job)
    return launcher.run(job)


def script_help(script: catalog.Script, use_env: Path | None) -> int:
    if isinstance(script, catalog.Notebook):
        print(f"\n{notebooks.build_parser().format_help()}", end="")
        return 0
    if use_env:
        environment = UsersEnvironment.at(use_env, script.framework)
    else:
        environment = Environment.locate(FRAMEWORKS[script.framework])
    if not environment.ready:
        print(
            f"\nThe script's flags will show here after: {program_name()} setup {script.framework}"
        )
        return 0
    if not use_env:
        for extra in extras.missing(script.source.sure_imports, script.path, environment):
            set_up = f"{program_name()} setup {script.framework} --extra {extra.name}"
            print(f"\nThe script's flags will show here after: {set_up}")
            return 0
    print(flush=True)
    exec_in_place(["python", "--", str(script.path), "--help"], environment)


RUN = Command("run", run, add_flags, USAGE, passes_on=True, has_own_help=True)
