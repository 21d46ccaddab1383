"""What each command does. A function's docstring is its help."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
from typing import NoReturn

from hvdbook import (
    catalog,
    cuda,
    doctor,
    install,
    lab,
    launch,
    mnist,
    notebooks,
    prediction,
    scaffold,
    scaling,
)
from hvdbook.environments import Environment
from hvdbook.errors import UserError
from hvdbook.recipes import FRAMEWORKS, RECIPES


def program_name() -> str:
    return "python3 -m hvdbook" if sys.argv[0].endswith("__main__.py") else "hvdbook"


def list_examples(_args: argparse.Namespace) -> int:
    """Show every example and notebook, a line each."""
    examples = catalog.everything()
    width = max(map(len, examples))
    for name, script in examples.items():
        kind = "Notebook. " * isinstance(script, catalog.Notebook) or "Recipe. " * script.is_recipe
        print(f"{name:{width}}  {script.framework:10}  {kind}{script.summary}")
    return 0


def set_up(args: argparse.Namespace) -> int:
    """Make environments, each with its own build of Horovod.

    `run` and `exec` do this on first use. It takes some minutes a framework, and needs a C++
    compiler and make, but no root. Horovod gets Gloo, and MPI too where one is installed.

    --gpu builds with CUDA and NCCL, for which it needs a CUDA toolkit but no GPU. From then on
    all commands use that build, until `setup FRAMEWORK --cpu`.

    variables:
      HVDBOOK_HOME           where environments and logs go (default: ~/.cache/hvdbook)
      HVDBOOK_PYTHON         the Python to build on (default: the first suitable one)
      HOROVOD_WITHOUT_MPI=1  leave out MPI even if it is installed
    """
    for name in args.frameworks:
        if args.gpu:
            cuda.recipe_for(name)  # refuse any of them before building the first
    for name in args.frameworks:
        if args.gpu or args.cpu:
            environment = install.choose(name, args.gpu, args.force)
        else:
            environment = install.ensure(RECIPES[name], args.force)
        print(f"{name} is ready: {environment.path}", flush=True)
    return 0


def run(args: argparse.Namespace) -> int:
    """Run an example or a notebook, or one of your own, under horovodrun.

    Prints the exact horovodrun line, then runs it, and exits with the job's status. Flags other
    than those below go to the script unchanged, as does everything after `--`. With a NAME,
    --help shows the script's flags too. A notebook is saved, with its outputs, under runs/.

    A script that uses hvd.elastic.run is launched as an elastic job, and one that uses
    torch.distributed in Horovod's place is launched with torchrun.

    A rank that keeps the others waiting is named after 60 s, and ends the job after 30 minutes.
    To change that, set HOROVOD_STALL_CHECK_TIME_SECONDS and HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.

    examples:
      hvdbook run pytorch_mnist --no-cuda
      hvdbook run keras_mnist -np 4 --epochs 2 --data-dir data/mnist
      hvdbook run collectives -np 3 --no-cuda
      hvdbook run pytorch_mnist --no-cuda --epochs 1 --timeline-filename timeline.json
      hvdbook run ./train.py -np 8 -H node1:4,node2:4
    """
    if args.help:
        args.parser.print_help()
        return script_help(catalog.find_script(args.name, args.framework)) if args.name else 0
    if not args.name:
        args.parser.error("give a NAME: an example that `list` shows, or the path of a script")
    script = catalog.find_script(args.name, args.framework)
    where = args.ranks, args.hosts, args.mpi, args.min_np, args.hosts_from, args.interfaces
    return launch.run(launch.Job(script, args.passed_on, *where, args.timeline_filename))


def script_help(script: catalog.Script) -> int:
    if isinstance(script, catalog.Notebook):
        print(f"\n{notebooks.build_parser().format_help()}", end="")
        return 0
    environment = Environment.locate(FRAMEWORKS[script.framework])
    if not environment.ready:
        print(
            f"\nThe script's flags will show here after: {program_name()} setup {script.framework}"
        )
        return 0
    print(flush=True)
    become(["python", "--", str(script.path), "--help"], environment)


def scale(args: argparse.Namespace) -> int:
    """Measure how a script's speed grows with its ranks.

    Runs it at each size in turn, for several rounds. Then shows images a second, efficiency and
    where a step's time goes, as a table, a plot and JSON. Other flags go to the script.

    Your own script must write images_per_second, of all ranks, to a metrics.jsonl.

    examples:
      hvdbook scale pytorch_mnist --no-cuda
      hvdbook scale keras_imagenet --synthetic --ranks 1,4,8 -H node1:4,node2:4
      hvdbook scale ./train.py --ranks 1,2,4 --rounds 5 --batch-size 128
    """
    script = catalog.find_script(args.name, args.framework)
    job = launch.Job(script, args.passed_on, 1, args.hosts, args.mpi, interfaces=args.interfaces)
    return scaling.scale(job, args.ranks, args.rounds, args.output_dir)


def predict(args: argparse.Namespace) -> int:
    """Predict a job's efficiency on more ranks than you can try.

    Take latency and bandwidth from two ranks on two hosts, with Horovod's pause turned off:
      HOROVOD_CYCLE_TIME=0 hvdbook doctor pytorch -H node1:1,node2:1

    example:
      hvdbook predict --step-ms 150 --gradient-mb 102 --latency-ms 0.2 --mb-per-second 1100
    """
    facts = args.step_ms, args.gradient_mb, args.latency_ms, args.mb_per_second, args.overlap
    print(prediction.render(prediction.Model(*facts), args.ranks))
    return 0


def see_doctor(args: argparse.Namespace) -> int:
    """Check a machine or a cluster before a long job.

    Starts a real job, and prints where each rank sits, what Horovod uses and how fast it is. Then
    come the findings, each with its cause and cure. The exit status is 1 if one is an error.

    examples:
      hvdbook doctor pytorch
      hvdbook doctor tensorflow -np 8 -H node1:4,node2:4 --mpi --data-dir /data/imagenet
      hvdbook doctor --probe > doctor.py    # one file, for srun or mpirun on any Horovod
    """
    if args.probe:
        print(doctor.PROBE.read_text(), end="")
        return 0
    if not args.framework:
        args.parser.error(f"give a FRAMEWORK: {', '.join(FRAMEWORKS)}")
    if args.timeout > 86400:
        args.parser.error("--timeout must be from 1 to 86400")
    flags = [args.framework, *["--no-cuda"] * args.no_cuda]
    flags += [f"--data-dir={args.data_dir}"] * bool(args.data_dir)
    script = catalog.Script(doctor.PROBE, args.framework)
    job = launch.Job(script, flags, args.ranks, args.hosts, args.mpi, interfaces=args.interfaces)
    return doctor.visit(job, args.timeout, args.json)


def execute(args: argparse.Namespace) -> int:
    """Run any command inside an environment.

    examples:
      hvdbook exec pytorch -- horovodrun --check-build
      hvdbook exec tensorflow -- pip install matplotlib
      hvdbook exec mxnet -- bash
    """
    if not args.passed_on:
        args.parser.error("give a COMMAND, as in: exec pytorch -- python")
    become(args.passed_on, install.ensure(RECIPES[args.framework]))


def open_lab(args: argparse.Namespace) -> int:
    """Open the notebooks in JupyterLab.

    Each notebook gets its framework's kernel, and is one rank there; live_ranks starts two of
    its own. Flags other than --no-cuda go to JupyterLab.

    examples:
      hvdbook lab pytorch --no-cuda
      hvdbook lab mxnet --no-browser --port 8890
    """
    install.ensure(FRAMEWORKS[args.framework])
    jupyter = install.ensure(RECIPES["jupyter"])
    os.environ.update(notebooks.HIDE_GPUS if args.no_cuda else {})
    become(lab.command(args.framework, jupyter, args.passed_on), jupyter)


def become(command: list[str], environment: Environment) -> NoReturn:
    """Replace this process, so that terminal, signals and status are the command's own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment.variables())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot run {command[0]!r}: {error}") from None


def new(args: argparse.Namespace) -> int:
    """Copy a skeleton to start your own training from.

    A script goes to DIR, a notebook to DIR/notebooks, and the digit sample, if it is needed, to
    DIR/data. With --slurm, a batch script goes beside it. Nothing is overwritten.
    """
    script = catalog.find_example(args.name)
    path = scaffold.copy_skeleton(script, args.folder, args.slurm)
    flags = "--no-cuda" + " --synthetic --epochs 1 --batch-size 4" * path.stem.endswith("_imagenet")
    print(f"Copied {path}{' and the digit sample' * script.uses_sample}. Edit it, and run it with:")
    print(f"  {program_name()} run {shlex.quote(str(path.absolute()))} {flags}")
    if args.slurm:
        files = (args.folder / f"{args.slurm}.sbatch").absolute(), path.absolute()
        print(f"To submit it, set the #SBATCH lines in {files[0].name}, and then:")
        print(f"  {program_name()} exec {script.framework} -- sbatch {shlex.join(map(str, files))}")
    return 0


def data(args: argparse.Namespace) -> int:
    """Download the full MNIST, or convert Keras's mnist.npz.

    A download is checked against MNIST's digests. No file is overwritten or left half written.
    The scripts themselves never touch the network.
    """
    if args.source:
        mnist.convert(args.source, args.folder)
    else:
        mnist.download([args.mirror] if args.mirror else mnist.MIRRORS, args.folder)
    print(f"Ready. Train on it with: --data-dir {shlex.quote(str(args.folder))}")
    return 0
