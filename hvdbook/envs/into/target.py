"""The user's environment: what it holds, and whether Horovod can go into it."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from hvdbook.envs import machine
from hvdbook.envs.reuse import RELEASE
from hvdbook.envs.specs import FRAMEWORKS, TRIED, Spec
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE

DESCRIBE = PACKAGE / "envs/in_env/describe.py"
OLDEST_PYTHON = (3, 9)
# The names that each framework may be installed under.
DISTRIBUTIONS = {
    "pytorch": ["torch"],
    "tensorflow": ["tensorflow", "tensorflow-cpu", "tf-nightly", "intel-tensorflow"],
    "mxnet": ["mxnet", "mxnet-cu117", "mxnet-cu116", "mxnet-cu112", "mxnet-cu102", "mxnet-native"],
}


@dataclass(frozen=True)
class Target:
    path: Path
    python: machine.Python
    packages: dict[str, str]  # the version of each
    folders: dict[str, str | None]  # where Horovod and each framework are imported from
    sites: list[str]  # where its Python finds packages
    installs_to: str

    @classmethod
    def at(cls, path: Path) -> Target:
        path = path.expanduser().absolute()
        program = str(path / "bin/python")
        is_an_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").is_dir()
        python = machine.describe_python(program) if is_an_environment else None
        if not python:
            raise UserError(
                f"{path} is not a venv or conda environment with a working bin/python. Pass the "
                "folder that contains bin, such as $VIRTUAL_ENV or $CONDA_PREFIX."
            )
        if tuple(map(int, python.version.rstrip("t").split("."))) < OLDEST_PYTHON:
            raise UserError(f"{path} has Python {python.version}, but 3.9 or later is needed.")
        modules = ["horovod", *(str(spec.module) for spec in FRAMEWORKS.values())]
        answer = machine.ask([program, "-B", str(DESCRIBE), *modules])
        if not answer:
            raise UserError(f"{program} cannot list its packages. Try `{program} {DESCRIBE}`.")
        return cls(path, python, **json.loads(answer.splitlines()[-1]))

    def version_of(self, spec: Spec) -> str:
        if not self.folders[str(spec.module)]:
            raise UserError(
                f"{self.path} has no {spec.module}. Install it there first. Or leave out --into, "
                f"to use the Cookbook's environment: hvdbook setup {spec.framework}"
            )
        names = [name for name in DISTRIBUTIONS[spec.framework] if name in self.packages]
        return self.packages[names[0]] if names else "unknown"

    def notice(self, spec: Spec) -> str | None:
        version = self.version_of(spec)
        tried = TRIED[spec.framework]
        if ".".join(version.split(".")[:2]) in tried:
            return None
        return (
            f"Notice: {spec.module} {version} is untested (tested: {', '.join(tried)}). If set-up "
            "succeeds, use `hvdbook check` to confirm that your script trains correctly."
        )

    def check_it_can_take(self, specs: Sequence[Spec]) -> None:
        """An existing Horovod is replaced, unless the user would lose something by that."""
        for folder in (self.installs_to, self.path / "bin"):
            if not os.access(folder, os.W_OK):
                raise UserError(f"{folder} cannot be written. Use an environment of your own.")
        if not (horovod := self.folders["horovod"]):
            return
        in_front = takewhile(lambda site: not Path(site).samefile(self.installs_to), self.sites)
        if os.path.dirname(horovod) in in_front:
            raise UserError(f"{horovod} would be imported before ours. Remove it from PYTHONPATH.")
        version = self.packages.get("horovod", "of no known version")
        if f"horovod-{version}" != RELEASE:
            raise UserError(
                f"{self.path} has Horovod {version}, but ours is {RELEASE}. Set-up never changes a "
                "package's version, so first run: "
                f"{shlex.quote(str(self.path))}/bin/pip uninstall horovod"
            )
        served = [
            name
            for name, spec in FRAMEWORKS.items()
            if self.folders[str(spec.module)] and any(Path(horovod).glob(f"{spec.module}/*.so"))
        ]
        asked = [spec.framework for spec in specs]
        if lost := [name for name in served if name not in asked]:
            raise UserError(
                f"the Horovod in {self.path} supports {' and '.join(lost)}, but the new one would "
                f"not. List all frameworks: hvdbook setup {' '.join(asked + lost)} --into PATH"
            )
