"""The command line: its words, its flags, and its exit status."""

from __future__ import annotations

import argparse
import inspect
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hvdbook import (
    __version__,
)
from hvdbook.commands import (
    data,
    execute,
    list_examples,
    new,
    open_lab,
    predict,
    program_name,
    run,
    scale,
    see_doctor,
    set_up,
)
from hvdbook.errors import Interrupted, UserError
from hvdbook.prediction import SIZES
from hvdbook.processes import raise_on_signals
from hvdbook.recipes import FRAMEWORKS, RECIPES

# The flags of `run` and `scale`, and how many values each takes. Any other word is the script's.
JOB_FLAGS = {
    **dict.fromkeys(["-np", "-H", "--framework", "--network-interface"], 1),
    **dict.fromkeys(["--mpi", "-h", "--help"], 0),
}
OWN_FLAGS = {
    "run": JOB_FLAGS | dict.fromkeys(["--min-np", "--hosts-from", "--timeline-filename"], 1),
    "scale": JOB_FLAGS | dict.fromkeys(["--ranks", "--rounds", "--output-dir"], 1),
}
MOST_RANKS = 1_000_000


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def sizes(text: str) -> list[int]:
    found = [positive(word.strip()) for word in text.split(",")]
    if max(found) > MOST_RANKS:
        raise argparse.ArgumentTypeError(f"must be at most {MOST_RANKS}")
    return sorted(set(found))


def between(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:g} to {most:g}, not {text!r}")
        return float(text)

    return number


def add_placement(add: Callable[..., argparse.Action]) -> None:
    add("-np", dest="ranks", type=positive, default=2, metavar="N", help="processes (default: 2)")
    add_hosts(add)


def add_hosts(add: Callable[..., argparse.Action]) -> None:
    add("-H", dest="hosts", help="HOST:SLOTS pairs, with commas (default: this machine)")
    add("--mpi", action="store_true", help="launch with MPI instead of Gloo")
    names = "with commas: those to use, where the hosts' names for them differ"
    add("--network-interface", dest="interfaces", metavar="NAMES", help=names)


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
    either = commands.choices["setup"].add_mutually_exclusive_group().add_argument
    either("--gpu", action="store_true", help="build with CUDA and NCCL, and use that from now on")
    either("--cpu", action="store_true", help="go back to the build for the CPU")

    add = command("run", run, "NAME [-np N] [-H HOSTS] [--mpi] [script's flags]")
    add("name", nargs="?", metavar="NAME", help="a name that `list` shows, or a path")
    add("-h", "--help", action="store_true", help="show this help message and exit")
    add_placement(add)
    add("--min-np", type=positive, metavar="N", help="elastic: the fewest to go on with (1)")
    add("--hosts-from", type=Path, metavar="FILE", help="elastic: as -H, but read every second")
    add("--framework", choices=FRAMEWORKS, help="for a script whose imports do not tell")
    add("--timeline-filename", type=Path, metavar="FILE", help="record Horovod's timeline there")

    add = command("scale", scale, "NAME [--ranks 1,2,4] [-H HOSTS] [--mpi] [script's flags]")
    add("name", metavar="NAME", help="a script that `list` shows, or a path")
    default = "default: 1,2,4 as far as there are cores; with -H, doubling up to all slots"
    add("--ranks", "-np", type=sizes, default=[], metavar="N,N", help=f"the sizes ({default})")
    add("--rounds", type=positive, default=3, metavar="N", help="runs of each size (default: 3)")
    add_hosts(add)
    add("--output-dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--framework", choices=FRAMEWORKS, help="for a script whose imports do not tell")

    add = command("predict", predict)
    amount = {"type": between(1e-6, 1e9), "required": True, "metavar": "X"}
    add("--step-ms", **amount, help="a step of one rank, as `scale` shows it")
    add("--gradient-mb", **amount, help="4 bytes a weight, or 2 with --fp16-allreduce")
    add("--latency-ms", **amount, help="of an allreduce of one number, between two ranks")
    add("--mb-per-second", **amount, help="of a large allreduce, likewise")
    hidden = "the share of a step that can hide the allreduce: 0 on CPUs, up to 0.6 on GPUs (0)"
    add("--overlap", type=between(0, 1), default=0, metavar="X", help=hidden)
    add("--ranks", type=sizes, default=SIZES, metavar="N,N", help="the sizes (default: 8 to 512)")

    add = command("doctor", see_doctor, "FRAMEWORK [-np N] [-H HOSTS] [--mpi] [flags]")
    add("framework", nargs="?", choices=FRAMEWORKS, metavar="FRAMEWORK", help=", ".join(FRAMEWORKS))
    add_placement(add)
    add("--data-dir", metavar="DIR", help="data that each rank reads some of")
    add("--no-cuda", action="store_true", help="ignore the GPUs")
    add("--timeout", type=positive, default=120, metavar="SECONDS", help="to give up after (120)")
    add("--json", action="store_true", help="print the report as one line of JSON")
    add("--probe", action="store_true", help="print the probe's source, and start no job")

    add = command("exec", execute, "FRAMEWORK -- COMMAND...")
    add("framework", choices=RECIPES, metavar="FRAMEWORK", help=environments)

    add = command("lab", open_lab, "FRAMEWORK [--no-cuda] [JupyterLab's flags]")
    add("framework", choices=FRAMEWORKS, metavar="FRAMEWORK", help=", ".join(FRAMEWORKS))
    add("--no-cuda", action="store_true", help="hide the GPUs from the kernels")

    add = command("new", new)
    add("name", metavar="NAME", help="a name that `list` shows")
    add("folder", type=Path, metavar="DIR", help="made if it is missing")
    add("--slurm", nargs="?", const="cpu", choices=["cpu", "gpu"], help="with a batch script (cpu)")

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
    if not (own := OWN_FLAGS.get("".join(ours))):
        return ours + rest, []
    passed_on: list[str] = []
    named = False
    while rest and (word := rest.pop(0)) != "--":
        flag, equals, _ = word.partition("=")
        if flag in own:
            ours += [word, rest.pop(0)] if own[flag] and rest and not equals else [word]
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
