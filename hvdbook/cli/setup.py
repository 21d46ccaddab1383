"""hvdbook setup"""

from __future__ import annotations

import argparse
import shlex
from functools import partial
from pathlib import Path

from hvdbook.cli.common import Command, program_name
from hvdbook.cli.flags import ENVIRONMENT_HELP
from hvdbook.envs import cuda, extras, install
from hvdbook.envs.specs import FRAMEWORKS, SPECS
from hvdbook.errors import UserError
from hvdbook.processes import in_a_child_that_outlives_a_kill


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("frameworks", nargs="+", choices=SPECS, metavar="FRAMEWORK", help=ENVIRONMENT_HELP)
    add("--force", action="store_true", help="download and compile again, even if it is ready")
    add("--into", type=Path, metavar="PATH", help="install into your own venv or conda environment")
    add(
        "--wheel",
        type=Path,
        metavar="DIR",
        help="save Horovod's wheel in DIR, or reuse the wheel that is there",
    )
    add("--extra", action="append", choices=extras.EXTRAS, help="add a package that a recipe needs")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--gpu", action="store_true", help="build with CUDA and NCCL, and use that from now on")
    either("--cpu", action="store_true", help="go back to the CPU build")


def set_up(args: argparse.Namespace) -> int:
    """Create environments, each with its own build of Horovod.

    `run` and `exec` do this on first use. It takes a few minutes per framework, and needs a C++
    compiler and make, but not root. Horovod is built with Gloo, and with MPI if one is installed.

    --gpu builds with CUDA and NCCL. This needs a CUDA toolkit, but not a GPU. All commands then
    use that build, until you run `setup FRAMEWORK --cpu`.

    --extra adds a large package that few scripts need. `run` and `check` add it automatically
    for a script that imports it.

    --into builds Horovod for the framework in your own environment, and installs it there. It
    never changes a package's version, and a failure leaves the environment unchanged. With
    --wheel, repeating the command later needs no compiler and no network.

    variables:
      HVDBOOK_HOME           where environments and logs go (default: ~/.cache/hvdbook)
      HVDBOOK_PYTHON         the Python to build on (default: the first suitable one)
      HOROVOD_WITHOUT_MPI=1  leave out MPI even if it is installed
    """
    for name in args.frameworks:
        if args.gpu:
            cuda.spec_for(name)  # refuse any of them before building the first
    into, wheel = args.into, args.wheel
    wanted = [extras.EXTRAS[name] for name in args.extra or ()]
    if wanted and (into or wheel or not set(args.frameworks) <= set(extras.FOR_FRAMEWORKS)):
        raise UserError(
            f"--extra works only in the Cookbook's {' or '.join(extras.FOR_FRAMEWORKS)} "
            "environment. Elsewhere, install the package with pip."
        )
    if into or wheel:
        names = sorted(set(args.frameworks))
        action = partial(set_up_elsewhere, names, into, wheel, args.gpu, args.force)
        return in_a_child_that_outlives_a_kill(action)
    for name in args.frameworks:
        if args.gpu or args.cpu:
            environment = install.choose(name, args.gpu, args.force)
        else:
            environment = install.ensure(SPECS[name], args.force)
        for extra in wanted:
            extras.add(extra, environment)
        print(f"{name} is ready: {environment.path}", flush=True)
    return 0


def set_up_elsewhere(
    names: list[str], into: Path | None, wheel: Path | None, gpu: bool, force: bool
) -> int:
    from hvdbook.envs.into import installation  # imported late, to keep start-up fast
    from hvdbook.envs.into.target import Target

    if not set(names) <= FRAMEWORKS.keys():
        raise UserError(f"--into and --wheel are for {', '.join(FRAMEWORKS)}.")
    if not into and len(names) > 1:
        raise UserError("each Cookbook environment holds one framework. Name one, or add --into.")
    specs = [FRAMEWORKS[name] for name in names]
    path = into or install.ensure(cuda.spec_for(names[0]) if gpu else specs[0]).path
    folder = wheel and wheel.expanduser().absolute()
    request = installation.Request(Target.at(path), specs, gpu, folder, bool(into), force)
    installation.set_up(request)
    if wheel:
        print(f"The wheels are in {wheel}.")
    if into:
        command = f"{program_name()} run SCRIPT --use-env {shlex.quote(str(into))}"
        print(f"Horovod is ready in {into}. To use it: {command}")
    return 0


SETUP = Command("setup", set_up, add_flags)
