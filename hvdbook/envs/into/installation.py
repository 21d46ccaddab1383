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
from hvdbook.envs.into.build_env import BuildEnvironment, cuda_of
from hvdbook.envs.into.rollback import rolled_back_on_failure
from hvdbook.envs.into.target import Target
from hvdbook.envs.reuse import RELEASE
from hvdbook.envs.specs import Spec
from hvdbook.envs.steps import Progress, Step, say
from hvdbook.errors import UserError

INTO = Spec("into", (), gigabytes=0.5)  # names the lock and the log
STEPS_WITH_A_BUILD = 8
STEPS_WITH_A_WHEEL = 4


@dataclass(frozen=True)
class Request:
    target: Target
    specs: Sequence[Spec]
    for_gpus: bool = False
    wheel_folder: Path | None = None
    installs: bool = True  # if not, the wheel is only tested in the build environment and saved
    force: bool = False


def kept_wheel(build_env: BuildEnvironment, request: Request) -> Path | None:
    if request.force or not request.wheel_folder:
        return None
    return next(request.wheel_folder.glob(f"{build_env.wheel_prefix}*.whl"), None)


def variables_for(environment: Environment, build_env: BuildEnvironment) -> dict[str, str]:
    """Variables under which importing the user's packages writes no bytecode next to them."""
    variables = install.clean_variables(environment, build_env.folder)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    if environment is not build_env and "PYTHONPATH" in os.environ:  # a cluster's modules set it
        variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
    return variables | {"PYTHONPYCACHEPREFIX": str(build_env.folder / "bytecode")}


def check_the_build_can_start(build_env: BuildEnvironment, log: TextIO) -> dict[str, str]:
    """Returns the variables that configure the build."""
    changes.check_no_patch_is_covered()
    options = build_env.build_options()
    for spec in build_env.specs:
        machine.check_compiler(spec, log)
    if build_env.for_gpus:
        specs = [replace(spec, cuda=cuda_of(build_env.target, spec)) for spec in build_env.specs]
        toolkits = [cuda.find_toolkit(spec) for spec in specs]
        options |= build_env.gpu_variables(toolkits[0])
    return options


def build_wheel(build_env: BuildEnvironment, progress: Progress, options: dict[str, str]) -> Path:
    variables = variables_for(build_env, build_env)
    progress.run(
        [build_env.tools_step(), *plans.source_steps(build_env)], build_env.folder, variables
    )
    build_env.show_the_users_packages()
    progress.run([build_env.compile_step()], build_env.folder, variables | options)
    (wheel,) = build_env.wheels.glob(f"{RELEASE}-*.whl")
    *_, abi, platform = wheel.name.split("-")
    return wheel.rename(wheel.with_name(f"{build_env.wheel_prefix}{abi}-{platform}"))


def keep(wheels: Path, folder: Path) -> None:
    for wheel in wheels.glob("*.whl"):
        draft = shutil.copy(wheel, folder / f".{wheel.name}.part")
        os.replace(draft, folder / wheel.name)


def wheels_named(names: Sequence[str], folder: Path) -> list[Path]:
    return [wheel for wheel in folder.glob("*.whl") if wheel.name.split("-")[0].lower() in names]


def install_step(build_env: BuildEnvironment, place: Environment, wheels: Sequence[Path]) -> Step:
    """Uses the build environment's pip, as the user's may have none. It resolves nothing."""
    pip = [place.program("python"), str(build_env.site_packages / "pip"), "--isolated"]
    flags = ["--no-index", "--no-deps", "--ignore-installed", "--no-warn-script-location"]
    command = [*pip, "install", *flags, "--no-compile", *map(str, wheels)]
    return Step("install Horovod", [command], f"Check that there is room in {place.path}.")


def smoke_test_step(build_env: BuildEnvironment, place: Environment, wheel: Path) -> Step:
    with zipfile.ZipFile(wheel) as archive:
        has_mpi = json.loads(archive.read("horovod/metadata.json"))["mpi"] == "TRUE"
    can_launch_mpi = shutil.which("mpirun", path=place.variables()["PATH"])
    controllers = ["Gloo", "MPI"] if has_mpi and can_launch_mpi else ["Gloo"]
    commands = []
    for spec in build_env.specs:
        commands += plans.smoke_test_commands(
            place, str(spec.module), controllers, build_env.for_gpus
        )
    fix = plans.CHECK_LOOPBACK
    if has_mpi:
        fix += " If MPI is broken or missing, build with HOROVOD_WITHOUT_MPI=1 and --force."
    return Step(plans.SMOKE_TEST_TITLE, commands, fix, timeout=plans.SMOKE_TEST_SECONDS)


def build_and_install(request: Request, build_env: BuildEnvironment, log: TextIO) -> None:
    target = request.target
    wheel = kept_wheel(build_env, request)
    progress = Progress(STEPS_WITH_A_WHEEL if wheel else STEPS_WITH_A_BUILD, log)
    options = {} if wheel else check_the_build_can_start(build_env, log)
    missing = [name for name in build_env.needed if name not in target.packages]

    variables = variables_for(build_env, build_env)
    if wheel:
        say(f"Using {wheel}.")
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheel.parent.as_uri()}
    # Save all dependencies with the wheel, because another environment may lack different ones.
    to_fetch = build_env.needed if request.wheel_folder and not wheel else missing
    progress.run(
        [build_env.create_step(), build_env.needed_step(to_fetch)], build_env.folder, variables
    )
    if wheel:
        build_env.show_the_users_packages()
    else:
        wheel = build_wheel(build_env, progress, options)

    theirs = UsersEnvironment(request.specs[0], target.python, None, target.path)
    place = theirs if request.installs else build_env
    wheels = [wheel, *wheels_named(missing, build_env.wheels)]
    steps = [install_step(build_env, place, wheels), smoke_test_step(build_env, place, wheel)]
    with rolled_back_on_failure(target, wheels) if request.installs else contextlib.nullcontext():
        progress.run(steps, build_env.folder, variables_for(place, build_env))
        if request.wheel_folder:
            keep(build_env.wheels, request.wheel_folder)


def check_request(request: Request) -> None:
    machine.check_platform()
    check_home()
    for spec in request.specs:
        request.target.version_of(spec)
        python = request.target.python
        if flaw := python.flaw(replace(spec, pythons=(python.version,))):
            raise UserError(f"the Python of {request.target.path} {flaw}.")
    if request.installs:
        request.target.check_it_can_take(request.specs)
    if request.wheel_folder:
        request.wheel_folder.mkdir(parents=True, exist_ok=True)


def set_up(request: Request) -> None:
    check_request(request)
    target = request.target
    found = " and ".join(f"{spec.module} {target.version_of(spec)}" for spec in request.specs)
    say(f"Setting up Horovod for {found}, on Python {target.python.version}.")
    for notice in filter(None, map(target.notice, request.specs)):
        say(notice)
    mpi = machine.find_mpi(os.pathsep.join([str(target.path / "bin"), *os.get_exec_path()]))
    with install.working_in_the_home(INTO), install.logged(log_path(INTO)) as log:
        machine.check_disk(INTO, home())
        with tempfile.TemporaryDirectory(prefix="build-env-", dir=home()) as folder:
            build_env = BuildEnvironment(
                request.specs[0],
                target.python,
                mpi,
                Path(folder),
                target,
                request.specs,
                request.for_gpus,
            )
            try:
                build_and_install(request, build_env, log)
            except UserError as error:
                raise UserError(f"{error}\n{target.path} was left unchanged.") from None
