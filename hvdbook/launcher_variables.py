"""The environment variables through which launchers and schedulers tell a process its place."""

from __future__ import annotations

import os
import re
from typing import NamedTuple


class VariableNames(NamedTuple):
    rank: str
    local_rank: str
    size: str


# The first that is set counts, since one launcher may run inside another.
VARIABLES_BY_LAUNCHER = {
    "horovodrun": VariableNames("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_SIZE"),
    "Open MPI": VariableNames(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"
    ),
    "MPICH": VariableNames("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    "torchrun": VariableNames("RANK", "LOCAL_RANK", "WORLD_SIZE"),
}
SRUN_SIZE = "SLURM_STEP_NUM_TASKS"
# With these, a process finds the other ranks.
RENDEZVOUS_VARIABLE = re.compile(
    r"HOROVOD_GLOO_RENDEZVOUS_\w+|(OMPI|PMIX?|MPI|TORCHELASTIC)_\w+|SLURM_STEP_\w*TASKS\w*"
)
# Horovod's Gloo and torch.distributed need these even in a job of one process.
PLACEMENT_VARIABLE = re.compile(r"(HOROVOD_)?(LOCAL_|CROSS_)?(RANK|(WORLD_)?SIZE)|MASTER_PORT")
# With these set, mpirun starts no more ranks than a scheduler's allocation has tasks.
ALLOCATION_PREFIXES = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "PMI_", "PMIX_", "OMPI_COMM_")


def first_number(variables: list[str]) -> int:
    values = [os.environ[name] for name in variables if os.getenv(name)]
    return int(values[0]) if values else 0


def own_rank() -> int:
    """This process's rank, known before hvd.init(). It is 0 without a launcher."""
    return first_number([names.rank for names in VARIABLES_BY_LAUNCHER.values()])


def own_local_rank() -> int:
    return first_number([names.local_rank for names in VARIABLES_BY_LAUNCHER.values()])


def processes_started() -> int:
    """The largest count that any launcher gives, whether or not the processes found each other."""
    variables = [SRUN_SIZE, *(names.size for names in VARIABLES_BY_LAUNCHER.values())]
    return max(int(os.getenv(name) or 1) for name in variables)
