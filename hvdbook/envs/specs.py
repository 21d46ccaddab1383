"""What goes into each environment."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from hvdbook.envs import changes

PINS = Path(__file__).resolve().parent / "pins"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")


@dataclass(frozen=True)
class Spec:
    """An environment's description."""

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
        """The exact versions of those packages, and of all their dependencies."""
        return PINS / f"{self.packages or self.name}.txt"

    def package_lists(self) -> list[Path]:
        included = re.findall(r"(?m)^-r (\S+)", self.wanted.read_text())
        return [self.wanted, self.pins, *(PINS / name for name in included)]

    def inputs(self) -> list[Path]:
        """Every file that decides what the environment holds."""
        files = self.package_lists()
        if self.module:
            files += [PINS / "horovod.txt", *changes.patches(), *changes.overlay().values()]
        return files

    def compiled_against(self) -> list[str]:
        """The pins of Horovod's release, and of the packages whose headers its build reads."""
        pins = [*self.pins.read_text().splitlines(), (PINS / "horovod.txt").read_text()]
        return [pin for pin in pins if re.match(rf"(horovod|{self.module}(.cpu)?|nvidia.*)==", pin)]


FRAMEWORKS = {
    spec.name: spec
    for spec in (
        Spec("mxnet", ("3.11",), gigabytes=2, module="mxnet", bare=("gluoncv",)),
        Spec("pytorch", (*PYTHONS, "3.15"), gigabytes=9, module="torch", cxx_standard=20),
        # tf-keras, which is Keras 2, would bring a second TensorFlow.
        Spec("tensorflow", PYTHONS, gigabytes=3, module="tensorflow", bare=("tf-keras",)),
    )
}
FOR_GPUS = {
    "pytorch": replace(FRAMEWORKS["pytorch"], name="pytorch-gpu", packages="pytorch", cuda=13),
    "tensorflow": replace(FRAMEWORKS["tensorflow"], name="tensorflow-gpu", gigabytes=10, cuda=12),
}
SPECS = {
    **FRAMEWORKS,
    "jupyter": Spec("jupyter", PYTHONS, gigabytes=0.5),
    "tools": Spec("tools", PYTHONS, gigabytes=1),
}
# The releases that `setup --into` is tested with. docs/how-to/your-environment.md has the table.
TRIED = {
    "mxnet": ("1.9",),
    "pytorch": ("2.4", "2.11", "2.13", "2.16"),
    "tensorflow": ("2.18", "2.22"),
}
