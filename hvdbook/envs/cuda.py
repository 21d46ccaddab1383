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
    "mxnet cannot be set up for GPUs. Its CUDA wheels end at CUDA 11, and do not include the "
    "libraries that they link to: CUDA 11, cuDNN 8, NCCL and the driver. Without those, Horovod's "
    "build cannot import MXNet. Use a cluster's own Horovod: see docs/how-to/gpus.md."
)
# For each CUDA, the oldest driver and the oldest GPUs.
REQUIREMENTS = {
    12: (525, "a P100 or a newer GPU"),
    13: (580, "a T4 or a newer GPU, so not a V100 or a P100"),
}


def spec_for(name: str) -> Spec:
    if name not in FOR_GPUS:
        raise UserError(NO_MXNET if name == "mxnet" else f"{name} holds no framework. Drop --gpu.")
    return FOR_GPUS[name]


def requirements(spec: Spec) -> str:
    """Printed before a build, which may run on a login node that has different GPUs or none."""
    assert spec.cuda
    driver, oldest = REQUIREMENTS[spec.cuda]
    return (
        f"These wheels are for CUDA {spec.cuda}. They need NVIDIA's driver {driver} or later, "
        f"and {oldest}. For another CUDA, install {spec.framework} for it in an environment of "
        f"your own, and then: hvdbook setup {spec.framework} --gpu --into PATH"
    )


def find_toolkit(spec: Spec) -> Path:
    """Asks nvcc for the toolkit's root, because the nvcc on the PATH is often a wrapper."""
    named = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME")
    nvcc = f"{named}/bin/nvcc" if named else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    fix = (
        f"Install NVIDIA's toolkit for CUDA {spec.cuda}, or `module load cuda`. Put its nvcc "
        f"on the PATH, or set CUDA_HOME to its folder. Or: hvdbook setup {spec.framework} --cpu"
    )
    if not (release := re.search(r"release (\d+)\.\d+", machine.ask([nvcc, "--version"]) or "")):
        raise UserError(f"a build for GPUs needs a CUDA toolkit, and {nvcc} does not run. {fix}")
    if int(release[1]) != spec.cuda:  # Horovod's kernels are started by the wheels' runtime
        raise UserError(f"{nvcc} is {release[0]}, but the wheels need {spec.cuda}. {fix}")
    plan = machine.ask(["sh", "-c", '"$0" --dryrun -E -x cu /dev/null 2>&1', nvcc]) or ""
    here = re.search(r"(?m)_HERE_=(.*)", plan)
    return Path(here[1] if here else os.path.dirname(nvcc)).resolve().parent


def nccl_home(environment: Environment) -> Path:
    """The NCCL from the framework's wheels, so that a process loads only one NCCL."""
    return environment.site_packages / "nvidia/nccl"


def link_libraries(environment: Environment) -> list[list[str]]:
    """The commands that put the wheels' libraries where they are looked for."""
    if not environment.spec.cuda:
        return []
    nvidia = nccl_home(environment).parent
    links = {"nccl/lib/libnccl.so": "libnccl.so.2"}  # the name that a linker wants
    if environment.spec.module == "tensorflow":
        # TensorFlow does not search cuSOLVER's folder, and without it uses no GPU at all.
        links["cusparse/lib/libcusolver.so.11"] = "../../cusolver/lib/libcusolver.so.11"
    return [["ln", "-sf", target, str(nvidia / name)] for name, target in links.items()]


def build_variables(environment: Environment) -> dict[str, str]:
    if not environment.spec.cuda:
        return {}
    return gpu_variables(environment, find_toolkit(environment.spec), nccl_home(environment))


def gpu_variables(environment: Environment, toolkit: Path, nccl: Path) -> dict[str, str]:
    own_programs, *other_programs = os.get_exec_path(environment.variables())
    variables = {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_HOME": str(nccl),
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_CUDA_HOME": str(toolkit),
        "CUDA_HOME": str(toolkit),  # for PyTorch, which says where the libraries are
        "CMAKE_PREFIX_PATH": f"{toolkit}/targets/x86_64-linux",  # conda's headers are only there
        # Horovod asks the PATH's nvcc which GPUs to compile for.
        "PATH": os.pathsep.join([own_programs, f"{toolkit}/bin", *other_programs]),
    }
    if chosen := os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST"):
        variables["HOROVOD_BUILD_CUDA_CC_LIST"] = chosen
    return variables
