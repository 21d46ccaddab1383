"""Large packages that few scripts need. They are added to an environment on their first use."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hvdbook.envs import install
from hvdbook.envs.environments import Environment, home
from hvdbook.envs.plans import CHECK_NETWORK, UV
from hvdbook.envs.specs import PINS
from hvdbook.envs.steps import Progress, Step, say

FOR_FRAMEWORKS = ("pytorch",)  # the extras' pins are resolved against these frameworks' pins


@dataclass(frozen=True)
class Extra:
    name: str
    package: str  # which is also the name of its module
    megabytes: int  # on the disk
    horovods_module: str | None = None  # which imports the package

    @property
    def pins(self) -> Path:
        return PINS / f"extra-{self.name}.txt"

    def is_among(self, imports: Iterable[str]) -> bool:
        modules = tuple(f"{name}." for name in (self.package, self.horovods_module) if name)
        return any(f"{name}.".startswith(modules) for name in imports)

    def unfinished_marker(self, environment: Environment) -> Path:
        """It exists while the package is being installed, and after that was interrupted."""
        return environment.path / f"{self.name}.unfinished"

    def is_in(self, environment: Environment) -> bool:
        """Any version counts, so that one installed by the user is kept."""
        is_there = (environment.site_packages / self.package).is_dir()
        return is_there and not self.unfinished_marker(environment).exists()


EXTRAS = {
    extra.name: extra
    for extra in (
        Extra("transformers", "transformers", megabytes=200),
        Extra("timm", "timm", megabytes=60),
        Extra("ray", "ray", megabytes=250, horovods_module="horovod.ray"),
        Extra("spark", "pyspark", megabytes=500, horovods_module="horovod.spark"),
    )
}


def add(extra: Extra, environment: Environment) -> None:
    with install.working_in_the_home(environment.spec):
        if extra.is_in(environment):
            return
        say(f"Adding {extra.package} to {environment.spec.name}, about {extra.megabytes} MB.")
        marker = extra.unfinished_marker(environment)
        command = [environment.program("python"), str(UV), "--no-cache", "--compile-bytecode"]
        command += ["-c", str(environment.spec.pins), "-c", str(extra.pins), extra.package]
        if marker.exists():
            command.append(f"--reinstall-package={extra.package}")
        step = Step(f"install {extra.package}", [command], CHECK_NETWORK)
        with (
            install.logged(home() / f"{extra.name}.log") as log,
            tempfile.TemporaryDirectory(prefix="build-", dir=environment.path) as folder,
        ):
            marker.touch()
            scratch = Path(folder)
            Progress(1, log).run([step], scratch, install.clean_variables(environment, scratch))
        marker.unlink()


def is_the_users_own(package: str, script: Path, environment: Environment) -> bool:
    """Whether the package is next to the script, on PYTHONPATH, or installed as editable."""
    folders = [str(script.resolve().parent)]
    if os.environ.get("PYTHONPATH"):
        folders += os.environ["PYTHONPATH"].split(os.pathsep)
    names = f"{package}.py", f"{package}/__init__.py"
    has_files = any(Path(folder, name).exists() for folder in folders for name in names)
    return has_files or any(environment.site_packages.glob(f"__editable__.{package}-*"))


def missing(imports: set[str], script: Path, environment: Environment) -> list[Extra]:
    """The extras that a script with these imports needs, and that are not installed."""
    if environment.spec.framework not in FOR_FRAMEWORKS:
        return []
    return [
        extra
        for extra in EXTRAS.values()
        if extra.is_among(imports)
        and not extra.is_in(environment)
        and not is_the_users_own(extra.package, script, environment)
    ]


def provide(imports: set[str], script: Path, environment: Environment) -> None:
    for extra in missing(imports, script, environment):
        add(extra, environment)
