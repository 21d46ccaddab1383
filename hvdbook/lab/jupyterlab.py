"""Prepares JupyterLab: a kernel for each framework that is set up, and a folder to serve."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from hvdbook.content import catalog, scaffold
from hvdbook.envs.environments import Environment, ready_environment
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.envs.steps import say
from hvdbook.files import PACKAGE
from hvdbook.lab import notebooks

COPY = Path("hvdbook-notebooks")
KERNEL = PACKAGE / "lab/in_env/kernel.py"
SERVER = PACKAGE / "lab/in_env/server.py"
# The course's first part is in PyTorch alone.
FIRST_NOTEBOOK = {
    "pytorch": "collectives",
    "tensorflow": "keras_tutorial",
    "mxnet": "gluon_tutorial",
}
OUTPUT_BYTES_PER_SECOND = 20_000_000  # Jupyter's own limit is for one process
MOST_RANKS = 16  # each open notebook starts that many kernels


def kernel_name(framework: str) -> str:
    """As the notebooks' metadata has it."""
    return f"hvdbook-{framework}"


def kernel_spec(
    framework: str, environment: Environment | None, is_single: bool
) -> dict[str, object]:
    """A single kernel is one process whatever -np says, for notebooks that start their own jobs."""
    labels = {
        "display_name": f"One process ({framework})" if is_single else f"Horovod ({framework})",
        "language": "python",
    }
    if not environment:  # the server refuses to start it, and names the command that sets it up
        return {**labels, "argv": ["false"], "metadata": {"needs": framework}}
    return {
        **labels,
        "argv": [environment.program("python"), str(KERNEL), "-f", "{connection_file}"],
        "env": {
            **({"HVDBOOK_LAB_RANKS": "1"} if is_single else {}),
            "PATH": f"{environment.path / 'bin'}:${{PATH}}",
            "VIRTUAL_ENV": str(environment.path),
            # A lone rank would otherwise start MPI, whose daemon listens on every interface, and
            # which cannot start again after hvd.shutdown().
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_GLOO_IFACE": "lo",
        },
    }


def register_kernels(jupyter: Environment) -> list[str]:
    """Inside JupyterLab's own environment, so that the user's Jupyter is left as it is."""
    names = []
    for framework in FRAMEWORKS:
        environment = ready_environment(framework)
        if not environment:
            say(f"For the notebooks in {framework}, start `lab {framework}`.")
        for suffix in ("", catalog.SINGLE_KERNEL_SUFFIX):
            folder = jupyter.path / "share/jupyter/kernels" / (kernel_name(framework) + suffix)
            spec = kernel_spec(framework, environment, is_single=bool(suffix))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "kernel.json").write_text(json.dumps(spec, indent=1))
            names.append(folder.name)
    return names


def variables(ranks: int) -> dict[str, str]:
    """What JupyterLab's kernels inherit. The kernel specs are shared by all running labs."""
    return {"HVDBOOK_LAB_RANKS": str(ranks), **notebooks.for_its_own_jobs(max(ranks, 2))}


def folder_to_serve() -> Path:
    """A clone is served as it is. An installed package is no place for edits, so it is copied."""
    if not catalog.INSTALLED:
        return catalog.ROOT
    for notebook in catalog.notebooks().values():
        if not (COPY / "notebooks" / notebook.path.name).exists():
            scaffold.copy_skeleton(notebook, COPY)
    say(f"Your copy of the notebooks is in {COPY}.")
    return COPY.absolute()


def opening(framework: str) -> list[str]:
    return [
        f"--ServerApp.root_dir={folder_to_serve()}",
        f"--LabApp.default_url=/lab/tree/notebooks/{FIRST_NOTEBOOK[framework]}.ipynb",
    ]


def command(framework: str, jupyter: Environment, words: Sequence[str]) -> list[str]:
    own_folder = any(word.startswith(("--notebook-dir", "--ServerApp.root_dir")) for word in words)
    return [
        jupyter.program("python"),
        str(SERVER),
        f"--ZMQChannelsWebsocketConnection.iopub_data_rate_limit={OUTPUT_BYTES_PER_SECOND}",
        *([] if own_folder else opening(framework)),
        f"--MappingKernelManager.default_kernel_name={kernel_name(framework)}",
        *(f"--KernelSpecManager.allowed_kernelspecs={name}" for name in register_kernels(jupyter)),
        *(["--allow-root"] if os.geteuid() == 0 else []),  # as in a container
        *words,
    ]
