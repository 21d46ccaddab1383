"""What a build for GPUs needs beyond one for the CPU: a toolkit, and NCCL."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from hvdbook.envs import machine
from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FOR_GPUS, Spec
from hvdbook.errors import UserError

NO_MXNET = (
    "mxnet cannot be set up for GPUs. Its CUDA wheels end at CUDA 11, and bring none of the "
    "libraries that they link to: CUDA 11's, cuDNN 8, NCCL and the driver's. Without those "
    "Horovod's build cannot import it. Use a cluster's own Horovod: see docs/gpus.md."
)


def recipe_for(name: str) -> Spec:
    if name not in FOR_GPUS:
        raise UserError(NO_MXNET if name == "mxnet" else f"{name} holds no framework. Drop --gpu.")
    return FOR_GPUS[name]


def find_toolkit(recipe: Spec) -> Path:
    """Its root, as nvcc itself tells it: the nvcc on a PATH is often a wrapper."""
    named = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME")
    nvcc = f"{named}/bin/nvcc" if named else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    cure = (
        f"Install NVIDIA's toolkit for CUDA {recipe.cuda}, or `module load cuda`. Put its nvcc "
        f"on the PATH, or name its folder in CUDA_HOME. Or: hvdbook setup {recipe.framework} --cpu"
    )
    if not (release := re.search(r"release (\d+)\.\d+", machine.ask([nvcc, "--version"]) or "")):
        raise UserError(f"a build for GPUs needs a CUDA toolkit, and {nvcc} does not run. {cure}")
    if int(release[1]) != recipe.cuda:  # Horovod's kernels are started by the wheels' runtime
        raise UserError(f"{nvcc} is {release[0]}, and the wheels need {recipe.cuda}. {cure}")
    plan = machine.ask(["sh", "-c", '"$0" --dryrun -E -x cu /dev/null 2>&1', nvcc]) or ""
    here = re.search(r"(?m)_HERE_=(.*)", plan)
    return Path(here[1] if here else os.path.dirname(nvcc)).resolve().parent


def nccl_home(environment: Environment) -> Path:
    """The NCCL that the framework's wheels bring, so that a process loads only one."""
    return environment.site_packages / "nvidia/nccl"


def link_libraries(environment: Environment) -> list[list[str]]:
    """The commands that put the wheels' libraries where they are looked for."""
    if not environment.recipe.cuda:
        return []
    nvidia = nccl_home(environment).parent
    links = {"nccl/lib/libnccl.so": "libnccl.so.2"}  # the name that a linker wants
    if environment.recipe.module == "tensorflow":
        # TensorFlow does not search cuSOLVER's folder, and without it uses no GPU at all.
        links["cusparse/lib/libcusolver.so.11"] = "../../cusolver/lib/libcusolver.so.11"
    return [["ln", "-sf", target, str(nvidia / name)] for name, target in links.items()]


def build_variables(environment: Environment) -> dict[str, str]:
    if not environment.recipe.cuda:
        return {}
    toolkit, nccl = find_toolkit(environment.recipe), nccl_home(environment)
    variables = {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_HOME": str(nccl),
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_CUDA_HOME": str(toolkit),
        "CUDA_HOME": str(toolkit),  # for PyTorch, which says where the libraries are
        "CMAKE_PREFIX_PATH": f"{toolkit}/targets/x86_64-linux",  # conda's headers are only there
        # Horovod asks the PATH's nvcc which GPUs to compile for.
        "PATH": os.pathsep.join(
            [str(environment.path / "bin"), f"{toolkit}/bin", *os.get_exec_path()]
        ),
    }
    if chosen := os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST"):
        variables["HOROVOD_BUILD_CUDA_CC_LIST"] = chosen
    return variables
