"""Keeps old module paths and names working after they have moved. New code uses the new ones."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

# Each old module, and the modules that hold its names now. All are below hvdbook.
MOVED: dict[str, list[str]] = {
    "catalog": ["content.catalog"],
    "commands": [
        "cli.common",
        "cli.data",
        "cli.doctor",
        "cli.execute",
        "cli.lab",
        "cli.listing",
        "cli.new",
        "cli.predict",
        "cli.run",
        "cli.scale",
        "cli.setup",
    ],
    "cuda": ["envs.cuda"],
    "elastic": ["launch.elastic"],
    "environments": ["envs.environments"],
    "hosts": ["launch.hosts"],
    "install": ["envs.install", "envs.plans"],
    "lab": ["launch.lab"],
    "machine": ["envs.machine"],
    "mnist": ["content.mnist"],
    "network": ["launch.network"],
    "notebooks": ["launch.notebooks"],
    "prediction": ["measure.prediction"],
    "preflight": ["doctor.preflight"],
    "probes": [],
    "probes.allreduce": ["in_env.allreduce"],
    "probes.doctor": [
        "in_env.probe.main",
        "in_env.probe.cores",
        "in_env.probe.data",
        "in_env.probe.gpus",
        "in_env.probe.ranks",
        "in_env.probe.speed",
        "in_env.probe.stragglers",
        "in_env.probe.versions",
        "doctor.report",
        "findings",
    ],
    "recipes": ["envs.specs", "envs.changes"],
    "runners": [],
    "runners.measured": ["in_env.measured"],
    "runners.notebook": ["in_env.notebook"],
    "runners.plot_scaling": ["in_env.plot_scaling"],
    "scaffold": ["content.scaffold"],
    "scaling": ["measure.scaling"],
    "scaling_report": ["measure.scaling_report"],
    "steps": ["envs.steps"],
    "trials": ["measure.trials"],
    # These three have become packages of the same name, which call old_names().
    "cli": ["cli.flags", "cli.words"],
    "doctor": ["doctor.examination"],
    "launch": ["launch.launcher"],
}
PACKAGES = ("cli", "doctor", "launch")
RENAMED = {"Recipe": "Spec", "RECIPES": "SPECS"}


def homes_of(module: str) -> list[str]:
    return [f"hvdbook.{home}" for home in MOVED[module.removeprefix("hvdbook.")]]


def locate(module: str, name: str) -> tuple[ModuleType, str]:
    """Returns the module that now holds an old module's name, and the name's new spelling."""
    new_name = RENAMED.get(name, name)
    if not name.startswith("__"):
        for home in map(importlib.import_module, homes_of(module)):
            if hasattr(home, new_name):
                return home, new_name
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def old_names(package: str) -> Callable[[str], Any]:
    """Returns the __getattr__ for a package that has replaced a module."""

    def find(name: str) -> Any:
        if name == "__all__":  # for `from package import *`
            names = {**vars(sys.modules[package]), **names_in(homes_of(package))}
            return [each for each in names if not each.startswith("_")]
        # `from package import module` looks here first, possibly in the middle of an import.
        if PathFinder.find_spec(name, sys.modules[package].__path__):
            return importlib.import_module(f"{package}.{name}")
        return getattr(*locate(package, name))

    sys.modules[package].__class__ = SplitModule
    return find


class SplitModule(ModuleType):
    """An old module that was split up. Setting a name also sets it in its new module."""

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, ModuleType):  # imports set modules, maybe too early for locate()
            with contextlib.suppress(AttributeError):  # it is a new name
                setattr(*locate(self.__name__, name), value)
        super().__setattr__(name, value)


def names_in(homes: list[str]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for home in reversed(homes):  # so that the first wins, as in locate()
        names.update(vars(importlib.import_module(home)))
    names.update({old: names[new] for old, new in RENAMED.items() if new in names})
    return {name: value for name, value in names.items() if not name.startswith("__")}


class Importer:
    """Resolves the old module paths, for `import` and for `python -m`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "hvdbook" or module not in MOVED or module in PACKAGES:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin=name, is_package=not MOVED[module])

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return SplitModule(spec.name) if len(homes_of(spec.name)) > 1 else None

    def exec_module(self, module: ModuleType) -> None:
        homes = homes_of(module.__name__)
        if len(homes) == 1:  # the import then returns the new module itself
            sys.modules[module.__name__] = importlib.import_module(homes[0])
        else:
            vars(module).update(names_in(homes))

    def get_code(self, name: str) -> CodeType:
        home = homes_of(name)[0]
        program = f"import runpy; runpy.run_module({home!r}, run_name=__name__, alter_sys=True)"
        return compile(program, name, "exec")


def install() -> None:
    # Goes first, because a clone may still have an old package's folder with only __pycache__.
    sys.meta_path.insert(0, Importer())
