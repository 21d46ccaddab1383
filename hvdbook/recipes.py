"""What goes into each environment."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

PINS = Path(__file__).resolve().parent / "pins"
PATCHES = Path(__file__).resolve().parent / "patches"


@dataclass(frozen=True)
class Recipe:
    name: str
    pythons: tuple[str, ...]  # the versions that the pins install on, preferred first
    gigabytes: float  # free disk that set-up needs at its peak
    module: str | None = None  # the framework's import name; None for no framework, no Horovod
    cxx_standard: int = 17
    bare: tuple[str, ...] = ()  # pinned packages to install without their own requirements
    cuda: int | None = None  # for a GPU build, the CUDA that the framework's wheels are made with
    packages: str | None = None  # the name of its pins, if that is not its own

    @property
    def framework(self) -> str:
        return self.name.removesuffix("-gpu")

    @property
    def wanted(self) -> Path:
        """The packages asked for by name."""
        return PINS / f"{self.packages or self.name}.in"

    @property
    def pins(self) -> Path:
        """The exact version of those, and of all that they bring."""
        return PINS / f"{self.packages or self.name}.txt"

    def inputs(self) -> list[Path]:
        """Every file that decides what the environment holds."""
        included = re.findall(r"(?m)^-r (\S+)", self.wanted.read_text())
        files = [self.wanted, self.pins, *(PINS / name for name in included)]
        if self.module:
            files += [PINS / "horovod.txt", *patches()]
        return files


def patches() -> list[Path]:
    return sorted(PATCHES.glob("*.patch"))


FRAMEWORKS = {
    recipe.name: recipe
    for recipe in (
        Recipe("mxnet", ("3.11",), gigabytes=2, module="mxnet", bare=("gluoncv",)),
        Recipe("pytorch", ("3.11", "3.12"), gigabytes=9, module="torch", cxx_standard=20),
        Recipe("tensorflow", ("3.11", "3.12"), gigabytes=3, module="tensorflow"),
    )
}
FOR_GPUS = {
    "pytorch": replace(FRAMEWORKS["pytorch"], name="pytorch-gpu", packages="pytorch", cuda=13),
    "tensorflow": replace(FRAMEWORKS["tensorflow"], name="tensorflow-gpu", gigabytes=10, cuda=12),
}
RECIPES = {
    **FRAMEWORKS,
    "jupyter": Recipe("jupyter", ("3.11", "3.12"), gigabytes=0.5),
    "tools": Recipe("tools", ("3.11", "3.12"), gigabytes=1),
}
