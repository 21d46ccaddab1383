"""The command line: its words, its help, and its exit status."""

from __future__ import annotations

import argparse
import inspect
import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from hvdbook import __version__, catalog, install, lab, launch, mnist, notebooks, scaffold
from hvdbook.environments import Environment
from hvdbook.errors import Interrupted, UserError
from hvdbook.processes import raise_on_signals
from hvdbook.recipes import FRAMEWORKS, RECIPES

# The flags of `run`, and how many values each takes. Any other word is the script's.
RUN_FLAGS = {
    **dict.fromkeys(["-np", "-H", "--framework", "--min-np", "--hosts-from"], 1),
    **dict.fromkeys(["--mpi", "-h", "--help"], 0),
}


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

    variables:
      HVDBOOK_HOME           where environments and logs go (default: ~/.cache/hvdbook)
      HVDBOOK_PYTHON         the Python to build on (default: the first suitable one)
      HOROVOD_WITHOUT_MPI=1  leave out MPI even if it is installed
    """
    for name in args.frameworks:
        print(f"{name} is ready: {install.ensure(RECIPES[name], args.force).path}", flush=True)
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
      hvdbook run ./train.py -np 8 -H node1:4,node2:4
    """
    if args.help:
        args.parser.print_help()
        return script_help(catalog.find_script(args.name, args.framework)) if args.name else 0
    if not args.name:
        args.parser.error("give a NAME: an example that `list` shows, or the path of a script")
    script = catalog.find_script(args.name, args.framework)
    where = args.ranks, args.hosts, args.mpi, args.min_np, args.hosts_from
    return launch.run(launch.Job(script, args.passed_on, *where))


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
    DIR/data. Nothing is overwritten.
    """
    path = scaffold.copy_skeleton(script := catalog.find_example(args.name), args.folder)
    flags = "--no-cuda" + " --synthetic --epochs 1 --batch-size 4" * path.stem.endswith("_imagenet")
    print(f"Copied {path}{' and the digit sample' * script.uses_sample}. Edit it, and run it with:")
    print(f"  {program_name()} run {shlex.quote(str(path.absolute()))} {flags}")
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


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program_name(),
        description="The Horovod Cookbook: distributed training scripts to run and to copy.",
        epilog=f"Start with: {program_name()} run pytorch_mnist --no-cuda",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hvdbook {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(
        name: str, action: Callable[[argparse.Namespace], int], usage: str | None = None
    ) -> Callable[..., argparse.Action]:
        description = (action.__doc__ or "").strip()
        sub = commands.add_parser(
            name,
            usage=usage and f"%(prog)s {usage}",
            help=description.partition("\n")[0],
            description=inspect.cleandoc(description),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=action is not run,
        )
        sub.set_defaults(action=action, parser=sub)
        return sub.add_argument

    environments = f"{', '.join(FRAMEWORKS)}; jupyter, for lab; or tools, for tests and docs"
    command("list", list_examples)

    add = command("setup", set_up)
    add("frameworks", nargs="+", choices=RECIPES, metavar="FRAMEWORK", help=environments)
    add("--force", action="store_true", help="make it anew even if it is ready")

    add = command("run", run, "NAME [-np N] [-H HOSTS] [--mpi] [script's flags]")
    add("name", nargs="?", metavar="NAME", help="a name that `list` shows, or a path")
    add("-h", "--help", action="store_true", help="show this help message and exit")
    add("-np", dest="ranks", type=positive, default=2, metavar="N", help="processes (default: 2)")
    add("-H", dest="hosts", help="HOST:SLOTS pairs, with commas (default: this machine)")
    add("--mpi", action="store_true", help="launch with MPI instead of Gloo")
    add("--min-np", type=positive, metavar="N", help="elastic: the fewest to go on with (1)")
    add("--hosts-from", type=Path, metavar="FILE", help="elastic: as -H, but read every second")
    add("--framework", choices=FRAMEWORKS, help="for a script whose imports do not tell")

    add = command("exec", execute, "FRAMEWORK -- COMMAND...")
    add("framework", choices=RECIPES, metavar="FRAMEWORK", help=environments)

    add = command("lab", open_lab, "FRAMEWORK [--no-cuda] [JupyterLab's flags]")
    add("framework", choices=FRAMEWORKS, metavar="FRAMEWORK", help=", ".join(FRAMEWORKS))
    add("--no-cuda", action="store_true", help="hide the GPUs from the kernels")

    add = command("new", new)
    add("name", metavar="NAME", help="a name that `list` shows")
    add("folder", type=Path, metavar="DIR", help="made if it is missing")

    add = command("data", data, "mnist [DIR] [--from FILE | --mirror URL]")
    add("dataset", choices=["mnist"], metavar="mnist")
    add("folder", nargs="?", type=Path, default="data/mnist", metavar="DIR", help="(data/mnist)")
    add("--from", dest="source", type=Path, metavar="FILE", help="a Keras mnist.npz to convert")
    add("--mirror", metavar="URL", help="another folder on the web with the four .gz files")
    return parser


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words and those to pass on. argparse must not see the latter: it would reshape them."""
    ours, rest = list(words[:1]), list(words[1:])
    if ours == ["exec"]:
        return ours + rest[:1], rest[2:] if rest[1:2] == ["--"] else rest[1:]
    if ours == ["lab"]:
        flags = [word for word in rest if word in ("--no-cuda", "-h", "--help")]
        rest = [word for word in rest if word not in flags]
        return ours + flags + rest[:1], rest[1:]
    if ours != ["run"]:
        return ours + rest, []
    passed_on: list[str] = []
    named = False
    while rest and (word := rest.pop(0)) != "--":
        flag, equals, _ = word.partition("=")
        if flag in RUN_FLAGS:
            ours += [word, rest.pop(0)] if RUN_FLAGS[flag] and rest and not equals else [word]
        elif not named and not word.startswith("-"):
            ours.insert(1, word)
            named = True
        else:
            passed_on.append(word)
    return ours, passed_on + rest


def main() -> int:
    parser = build_parser()
    ours, passed_on = split(sys.argv[1:])
    args = parser.parse_args(ours or ["--help"], argparse.Namespace(passed_on=passed_on))
    raise_on_signals()
    try:
        return int(args.action(args))
    except BrokenPipeError:  # as in `hvdbook list | head`
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        print(f"hvdbook: {error}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        print(f"\nhvdbook: stopped by {signal.Signals(stop.signum).name}", file=sys.stderr)
        # End by the signal itself, so that a shell loop around this command ends too.
        signal.signal(stop.signum, signal.SIG_DFL)
        signal.raise_signal(stop.signum)
        return 128 + stop.signum
