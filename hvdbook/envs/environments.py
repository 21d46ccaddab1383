"""Where an environment lives, and when it counts as ready."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from hvdbook.envs import changes, machine
from hvdbook.envs.specs import FOR_GPUS, FRAMEWORKS, Spec
from hvdbook.errors import UserError


def home() -> Path:
    return Path(os.environ.get("HVDBOOK_HOME") or "~/.cache/hvdbook").expanduser().resolve()


def check_home() -> None:
    if odd := re.search(r"[^\w/.@-]", str(home())):
        raise UserError(
            f"Horovod's build cannot handle the {odd[0]!r} in {home()}. "
            "Set HVDBOOK_HOME to a path of letters, digits and / . _ - @"
        )


def log_path(spec: Spec) -> Path:
    return home() / f"{spec.name}.log"


def gpu_choice(framework: str) -> Path:
    """While this file exists, the framework's name means its GPU build."""
    return home() / f"{framework}.use-gpu"


def compiled_home() -> Path:
    return home() / "compiled"


def downloads(spec: Spec) -> Path:
    """uv's cache. It is kept after a failed set-up, so that a second try is quick."""
    return home() / f"{spec.name}.downloads"


def was_made_by_a_set_up(folder: Path) -> bool:
    """The name is not enough, because a user's own pytorch-20250101 has the same form."""
    signs = ("ready", "pyvenv.cfg", "build-????????")
    return any(any(folder.glob(sign)) for sign in signs)


def folders_of(name: str) -> list[Path]:
    """All environments of one name, finished or not."""
    found = home().glob(f"{name}-{'[0-9a-f]' * 8}")
    return sorted(path for path in found if path.is_dir() and was_made_by_a_set_up(path))


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Record:
    """Digests of what an environment was built from. They are stored in its marker file."""

    machine: str = ""  # the Python and the MPI
    packages: str = ""
    compiled: str = ""  # the name of its folder in compiled_home()


def read_record(path: Path) -> Record:
    """Returns an empty record if the environment is not ready, or its marker has no record."""
    try:
        return Record(**json.loads((path / "ready").read_bytes()))
    except (OSError, ValueError, TypeError):
        return Record()


@dataclass(frozen=True)
class Environment:
    spec: Spec
    base: machine.Python
    mpi: str | None

    @classmethod
    def locate(cls, spec: Spec) -> Environment:
        """The environment that suits this machine now, whether or not it has been made."""
        if spec.name in FOR_GPUS and gpu_choice(spec.name).exists():
            spec = FOR_GPUS[spec.name]
        return cls.for_this_machine(spec)

    @classmethod
    def for_this_machine(cls, spec: Spec) -> Environment:
        """As locate(), but whether or not the user has chosen a GPU build."""
        machine.check_platform()
        check_home()
        return cls(spec, machine.find_python(spec), machine.find_mpi() if spec.module else None)

    def build_options(self) -> dict[str, str]:
        """The variables that tell Horovod's build what to compile."""
        return self.options_for({name: name == self.spec.framework for name in FRAMEWORKS})

    def options_for(self, frameworks: dict[str, bool]) -> dict[str, str]:
        wanted = frameworks | {"gloo": True, "mpi": self.mpi is not None, "nvtx": False}
        return {
            f"HOROVOD_{'WITH' if on else 'WITHOUT'}_{name.upper()}": "1"
            for name, on in wanted.items()
        }

    @cached_property
    def path(self) -> Path:
        """Named by a digest of all that went into it, so a stale one is never found."""
        # A virtual environment cannot be moved, so its home counts too.
        facts = (str(home()), self.base.path, self.base.version, self.mpi, self.build_options())
        files = [file.read_bytes() for file in self.spec.inputs()]
        overlaid = list(changes.overlay()) if self.spec.module else []
        return home() / f"{self.spec.name}-{digest(facts, files, overlaid)}"

    def record(self) -> Record:
        python = self.base.path, self.base.version
        package_lists = [file.read_bytes() for file in self.spec.package_lists()]
        gpu_models = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST") if self.spec.cuda else None
        options = python, self.mpi, self.build_options(), gpu_models
        compiled = digest(options, self.spec.compiled_against(), changes.for_the_compiler())
        return Record(
            machine=digest(python, self.mpi),
            packages=digest(str(home()), python, package_lists),
            compiled=f"{self.spec.name}-{compiled}" if self.spec.module else "",
        )

    @property
    def site_packages(self) -> Path:
        return self.path / f"lib/python{self.base.version}/site-packages"

    @property
    def marker(self) -> Path:
        """Written as the very last step of a set-up."""
        return self.path / "ready"

    @property
    def untested_marker(self) -> Path:
        """Exists from the end of the build until the two-rank test has passed."""
        return self.path / "unproven"

    @property
    def may_use_gpus(self) -> bool:
        return bool(self.spec.cuda)

    @property
    def ready(self) -> bool:
        return self.marker.exists()

    def mark_ready(self) -> None:
        draft = self.marker.with_suffix(".part")
        draft.write_text(json.dumps(asdict(self.record())))
        draft.replace(self.marker)

    def program(self, name: str) -> str:
        return str(self.path / "bin" / name)

    def variables(self) -> dict[str, str]:
        """This process's variables, as they would be with the environment activated."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        variables["VIRTUAL_ENV"] = str(self.path)
        variables["PATH"] = os.pathsep.join([str(self.path / "bin"), *os.get_exec_path()])
        return variables

    def siblings(self) -> list[Path]:
        """Environments of the same name from other pins, patches, Pythons or MPIs."""
        return [path for path in folders_of(self.spec.name) if path != self.path]


def ready_environment(framework: str) -> Environment | None:
    with contextlib.suppress(UserError):  # this machine may lack its Python
        if (environment := Environment.locate(FRAMEWORKS[framework])).ready:
            return environment
    return None


@dataclass(frozen=True)
class UsersEnvironment(Environment):
    """A venv or a conda environment that the user has made, with a Horovod of its own."""

    folder: Path

    @classmethod
    def at(cls, folder: Path, framework: str) -> Environment:
        folder = folder.expanduser()
        python = machine.describe_python(str(folder / "bin/python"))
        if not (python and (folder / "bin/horovodrun").exists()):
            raise UserError(
                f"{folder} lacks bin/python or bin/horovodrun. Pass the folder of a venv or a "
                "conda environment in which Horovod is installed. To install it: "
                f"hvdbook setup {framework} --into {shlex.quote(str(folder))}"
            )
        return cls(FRAMEWORKS[framework], python, None, folder.absolute())

    @cached_property
    def path(self) -> Path:
        return self.folder

    @property
    def ready(self) -> bool:
        return True

    @property
    def may_use_gpus(self) -> bool:
        """We do not know what its Horovod was built for."""
        return Path("/dev/nvidiactl").exists()
