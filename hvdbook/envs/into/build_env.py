"""A temporary venv for the build tools, which can also import the user's packages."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hvdbook.envs import changes, cuda, machine, plans
from hvdbook.envs.environments import Environment, digest
from hvdbook.envs.into.target import Target
from hvdbook.envs.reuse import RELEASE
from hvdbook.envs.specs import FRAMEWORKS, PINS, Spec
from hvdbook.envs.steps import Step
from hvdbook.errors import UserError

TOOLS = PINS / "build-tools.in"
NEEDED = ["cloudpickle", "packaging", "psutil", "pyyaml"]  # by Horovod, to run
NEEDED_FOR_PYTORCH = ["cffi", "pycparser"]
LIBRARY_FOLDERS = ("lib", "lib64", "lib/x86_64-linux-gnu")
ASK_FOR_CUDA = {
    "torch": "import torch; print(torch.version.cuda)",
    "tensorflow": "import tensorflow as tf; print(tf.sysconfig.get_build_info()['cuda_version'])",
}


@dataclass(frozen=True)
class BuildEnvironment(Environment):
    folder: Path
    target: Target
    specs: Sequence[Spec]
    for_gpus: bool

    @cached_property
    def path(self) -> Path:
        return self.folder / "venv"

    @property
    def wheels(self) -> Path:
        return self.folder / "wheels"

    @property
    def needed(self) -> list[str]:
        is_for_pytorch = any(spec.module == "torch" for spec in self.specs)
        return NEEDED + NEEDED_FOR_PYTORCH * is_for_pytorch

    @property
    def wheel_prefix(self) -> str:
        """The wheel's build tag tells people and later set-ups what it was built for."""
        parts = [f"{spec.module}{self.target.version_of(spec)}" for spec in self.specs]
        sources = [path.read_bytes() for path in [*changes.patches(), *changes.overlay().values()]]
        parts += ["nccl" if self.for_gpus else "cpu", digest(sources)]
        tag = re.sub(r"[^\w.]", ".", "_".join(parts))
        python = self.base.version.replace(".", "").rstrip("t")
        return f"{RELEASE}-0_{tag}-cp{python}-"

    def build_options(self) -> dict[str, str]:
        wanted = {name: any(name == spec.framework for spec in self.specs) for name in FRAMEWORKS}
        return self.options_for(wanted)

    def variables(self) -> dict[str, str]:
        variables = super().variables()
        programs = [str(self.path / "bin"), str(self.target.path / "bin"), *os.get_exec_path()]
        variables["PATH"] = os.pathsep.join(programs)  # a conda environment may have its own MPI
        return variables

    def create_step(self) -> Step:
        fix = f"{self.base.path} must be able to make a venv."
        return Step(
            "create a build environment", [[self.base.path, "-m", "venv", str(self.path)]], fix
        )

    def show_the_users_packages(self) -> None:
        """Uses symlinks, because Horovod's build cannot handle a path with a space in it."""
        lines = []
        for number, site in enumerate(self.target.sites):
            link = self.folder / f"site{number}"
            link.symlink_to(site)
            lines.append(f"import site; site.addsitedir({str(link)!r})\n")
        (self.site_packages / "zz-the-users.pth").write_text("".join(lines))

    def tools_step(self) -> Step:
        pip = [self.program("pip"), "install", "--no-compile", "-r", str(TOOLS)]
        return Step("fetch the build's tools", [pip], plans.CHECK_NETWORK)

    def wheel_command(self, *words: str) -> list[str]:
        return [self.program("pip"), "wheel", "--no-deps", "--wheel-dir", str(self.wheels), *words]

    def needed_step(self, names: Sequence[str]) -> Step:
        commands = [self.wheel_command(*names)] if names else []
        return Step("fetch what Horovod needs", commands, plans.CHECK_NETWORK)

    def compile_step(self) -> Step:
        flags = ["--verbose", "--no-cache-dir", "--no-build-isolation"]
        parts = plans.controllers(self) + ["NCCL"] * self.for_gpus
        fix = "See docs/how-to/your-environment.md for the releases and compilers known to work."
        command = self.wheel_command(*flags, f"./{plans.SOURCE}")
        title = f"compile Horovod with {' and '.join(parts)}"
        return Step(title, [command], fix + plans.without_mpi(self))

    def gpu_variables(self, toolkit: Path) -> dict[str, str]:
        """Links libnccl.so in our own folder. The linker needs that name, and wheels lack it."""
        headers, library = self.find_nccl()
        ours = self.folder / "nccl"
        (ours / "lib").mkdir(parents=True)
        (ours / "include").symlink_to(headers)
        (ours / "lib/libnccl.so").symlink_to(library)
        return cuda.gpu_variables(self, toolkit, ours)

    def find_nccl(self) -> tuple[Path, Path]:
        """The folder of its headers, and its library."""
        named = os.environ.get("HOROVOD_NCCL_HOME")
        of_wheels = [Path(site, "nvidia/nccl") for site in self.target.sites]
        homes = [Path(named).absolute()] if named else [*of_wheels, self.target.path, Path("/usr")]
        for folder, libraries in itertools.product(homes, LIBRARY_FOLDERS):
            library = folder / libraries / "libnccl.so.2"
            if (folder / "include/nccl.h").exists() and library.exists():
                return folder / "include", library
        raise UserError(
            f"no NCCL was found for {self.target.path}. Set HOROVOD_NCCL_HOME to a folder that "
            "contains include/nccl.h and lib/libnccl.so.2."
        )


def cuda_of(target: Target, spec: Spec) -> int:
    """The major version that the user's framework was built with."""
    python = str(target.path / "bin/python")
    answer = machine.ask([python, "-B", "-c", ASK_FOR_CUDA[str(spec.module)]], seconds=300)
    if not (version := re.search(r"(?m)^(\d+)\.\d", answer or "")):
        raise UserError(f"the {spec.module} in {target.path} is not built for CUDA. Drop --gpu.")
    return int(version[1])
