"""Where an environment lives, and when it counts as ready."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hvdbook import machine
from hvdbook.errors import UserError
from hvdbook.recipes import FOR_GPUS, FRAMEWORKS, Recipe


def home() -> Path:
    return Path(os.environ.get("HVDBOOK_HOME") or "~/.cache/hvdbook").expanduser().resolve()


def log_path(recipe: Recipe) -> Path:
    return home() / f"{recipe.name}.log"


def gpu_choice(framework: str) -> Path:
    """While this file exists, the framework's name means its GPU build."""
    return home() / f"{framework}.use-gpu"


@dataclass(frozen=True)
class Environment:
    recipe: Recipe
    base: machine.Python
    mpi: str | None

    @classmethod
    def locate(cls, recipe: Recipe) -> Environment:
        """The environment that suits this machine now, whether or not it has been made."""
        machine.check_platform()
        if odd := re.search(r"[^\w/.@-]", str(home())):
            raise UserError(
                f"Horovod's build cannot handle the {odd[0]!r} in {home()}. "
                "Set HVDBOOK_HOME to a path of letters, digits and / . _ - @"
            )
        if recipe.name in FOR_GPUS and gpu_choice(recipe.name).exists():
            recipe = FOR_GPUS[recipe.name]
        return cls(
            recipe, machine.find_python(recipe), machine.find_mpi() if recipe.module else None
        )

    def build_options(self) -> dict[str, str]:
        """The variables that tell Horovod's build what to compile."""
        wanted = {name: name == self.recipe.framework for name in FRAMEWORKS}
        wanted.update(gloo=True, mpi=self.mpi is not None, nvtx=False)
        return {
            f"HOROVOD_{'WITH' if on else 'WITHOUT'}_{name.upper()}": "1"
            for name, on in wanted.items()
        }

    @cached_property
    def path(self) -> Path:
        """Named by a digest of all that went into it, so a stale one is never found."""
        # A virtual environment cannot be moved, so its home counts too.
        facts = (str(home()), self.base.path, self.base.version, self.mpi, self.build_options())
        files = [file.read_bytes() for file in self.recipe.inputs()]
        digest = hashlib.sha256(repr((facts, files)).encode()).hexdigest()
        return home() / f"{self.recipe.name}-{digest[:8]}"

    @property
    def marker(self) -> Path:
        """Written as the very last step of a set-up."""
        return self.path / "ready"

    @property
    def ready(self) -> bool:
        return self.marker.exists()

    def program(self, name: str) -> str:
        return str(self.path / "bin" / name)

    def variables(self) -> dict[str, str]:
        """This process's variables, as they would be with the environment activated."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        variables["VIRTUAL_ENV"] = str(self.path)
        variables["PATH"] = os.pathsep.join([str(self.path / "bin"), *os.get_exec_path()])
        return variables

    def siblings(self) -> list[Path]:
        """Environments of the same name from other pins, Pythons or MPIs."""
        return sorted(set(home().glob(f"{self.recipe.name}-{'[0-9a-f]' * 8}")) - {self.path})
