"""Implements `setup --into` and `setup --wheel`: builds or finds a wheel, installs it, tests it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from hvdbook.envs import changes, cuda, install, machine, plans
from hvdbook.envs.environments import Environment, UsersEnvironment, check_home, home, log_path
from hvdbook.envs.into.delivery import revocable
from hvdbook.envs.into.target import Target
from hvdbook.envs.into.workshop import Workshop, cuda_of
from hvdbook.envs.reuse import RELEASE
from hvdbook.envs.specs import Spec
from hvdbook.envs.steps import Progress, Step, say
from hvdbook.errors import UserError

INTO = Spec("into", (), gigabytes=0.5)  # names the lock and the log
STEPS_WITH_A_BUILD = 8
STEPS_WITH_A_WHEEL = 4


@dataclass(frozen=True)
class Order:
    target: Target
    specs: Sequence[Spec]
    for_gpus: bool = False
    wheel_folder: Path | None = None
    installs: bool = True  # if not, the wheel is only tested in the workshop and saved
    force: bool = False


def kept_wheel(workshop: Workshop, order: Order) -> Path | None:
    if order.force or not order.wheel_folder:
        return None
    return next(order.wheel_folder.glob(f"{workshop.wheel_prefix}*.whl"), None)


def variables_for(environment: Environment, workshop: Workshop) -> dict[str, str]:
    """Variables under which importing the user's packages writes no bytecode next to them."""
    variables = install.clean_variables(environment, workshop.folder)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    if environment is not workshop and "PYTHONPATH" in os.environ:  # a cluster's modules set it
        variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
    return variables | {"PYTHONPYCACHEPREFIX": str(workshop.folder / "bytecode")}


def check_the_build_can_start(workshop: Workshop, log: TextIO) -> dict[str, str]:
    """Returns the variables that configure the build."""
    changes.check_no_patch_is_covered()
    options = workshop.build_options()
    for spec in workshop.specs:
        machine.check_compiler(spec, log)
    if workshop.for_gpus:
        specs = [replace(spec, cuda=cuda_of(workshop.target, spec)) for spec in workshop.specs]
        toolkits = [cuda.find_toolkit(spec) for spec in specs]
        options |= workshop.gpu_variables(toolkits[0])
    return options


def build_wheel(workshop: Workshop, progress: Progress, options: dict[str, str]) -> Path:
    variables = variables_for(workshop, workshop)
    progress.run([workshop.tools_step(), *plans.source_steps(workshop)], workshop.folder, variables)
    workshop.show_the_users_packages()
    progress.run([workshop.compile_step()], workshop.folder, variables | options)
    (wheel,) = workshop.wheels.glob(f"{RELEASE}-*.whl")
    *_, abi, platform = wheel.name.split("-")
    return wheel.rename(wheel.with_name(f"{workshop.wheel_prefix}{abi}-{platform}"))


def keep(wheels: Path, folder: Path) -> None:
    for wheel in wheels.glob("*.whl"):
        draft = shutil.copy(wheel, folder / f".{wheel.name}.part")
        os.replace(draft, folder / wheel.name)


def wheels_named(names: Sequence[str], folder: Path) -> list[Path]:
    return [wheel for wheel in folder.glob("*.whl") if wheel.name.split("-")[0].lower() in names]


def install_step(workshop: Workshop, place: Environment, wheels: Sequence[Path]) -> Step:
    """Uses the workshop's pip, as the user's environment may have none. It resolves nothing."""
    pip = [place.program("python"), str(workshop.site_packages / "pip"), "--isolated"]
    flags = ["--no-index", "--no-deps", "--ignore-installed", "--no-warn-script-location"]
    command = [*pip, "install", *flags, "--no-compile", *map(str, wheels)]
    return Step("install Horovod", [command], f"Check that there is room in {place.path}.")


def proof_step(workshop: Workshop, place: Environment, wheel: Path) -> Step:
    with zipfile.ZipFile(wheel) as archive:
        has_mpi = json.loads(archive.read("horovod/metadata.json"))["mpi"] == "TRUE"
    can_launch_mpi = shutil.which("mpirun", path=place.variables()["PATH"])
    controllers = ["Gloo", "MPI"] if has_mpi and can_launch_mpi else ["Gloo"]
    commands = []
    for spec in workshop.specs:
        commands += plans.proofs(place, str(spec.module), controllers, workshop.for_gpus)
    cure = plans.CHECK_LOOPBACK
    if has_mpi:
        cure += " If MPI is broken or missing, build with HOROVOD_WITHOUT_MPI=1 and --force."
    return Step(plans.PROOF, commands, cure, timeout=plans.PROOF_SECONDS)


def carry_out(order: Order, workshop: Workshop, log: TextIO) -> None:
    target = order.target
    wheel = kept_wheel(workshop, order)
    progress = Progress(STEPS_WITH_A_WHEEL if wheel else STEPS_WITH_A_BUILD, log)
    options = {} if wheel else check_the_build_can_start(workshop, log)
    missing = [name for name in workshop.needed if name not in target.packages]

    variables = variables_for(workshop, workshop)
    if wheel:
        say(f"Using {wheel}.")
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheel.parent.as_uri()}
    # Save all dependencies with the wheel, because another environment may lack different ones.
    to_fetch = workshop.needed if order.wheel_folder and not wheel else missing
    progress.run([workshop.open_step(), workshop.needed_step(to_fetch)], workshop.folder, variables)
    if wheel:
        workshop.show_the_users_packages()
    else:
        wheel = build_wheel(workshop, progress, options)

    theirs = UsersEnvironment(order.specs[0], target.python, None, target.path)
    place = theirs if order.installs else workshop
    wheels = [wheel, *wheels_named(missing, workshop.wheels)]
    steps = [install_step(workshop, place, wheels), proof_step(workshop, place, wheel)]
    with revocable(target, wheels) if order.installs else contextlib.nullcontext():
        progress.run(steps, workshop.folder, variables_for(place, workshop))
        if order.wheel_folder:
            keep(workshop.wheels, order.wheel_folder)


def check_order(order: Order) -> None:
    machine.check_platform()
    check_home()
    for spec in order.specs:
        order.target.version_of(spec)
        python = order.target.python
        if flaw := python.flaw(replace(spec, pythons=(python.version,))):
            raise UserError(f"the Python of {order.target.path} {flaw}.")
    if order.installs:
        order.target.check_it_can_take(order.specs)
    if order.wheel_folder:
        order.wheel_folder.mkdir(parents=True, exist_ok=True)


def set_up(order: Order) -> None:
    check_order(order)
    target = order.target
    found = " and ".join(f"{spec.module} {target.version_of(spec)}" for spec in order.specs)
    say(f"Setting up Horovod for {found}, on Python {target.python.version}.")
    for notice in filter(None, map(target.notice, order.specs)):
        say(notice)
    mpi = machine.find_mpi(os.pathsep.join([str(target.path / "bin"), *os.get_exec_path()]))
    with install.working_in_the_home(INTO), install.logged(log_path(INTO)) as log:
        machine.check_disk(INTO, home())
        with tempfile.TemporaryDirectory(prefix="workshop-", dir=home()) as folder:
            workshop = Workshop(
                order.specs[0],
                target.python,
                mpi,
                Path(folder),
                target,
                order.specs,
                order.for_gpus,
            )
            try:
                carry_out(order, workshop, log)
            except UserError as error:
                raise UserError(f"{error}\n{target.path} was left unchanged.") from None
