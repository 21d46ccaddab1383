"""Horovod for MXNet."""

from horovod.common.util import check_extension

check_extension("horovod.mxnet", "HOROVOD_WITH_MXNET", __file__, "mpi_lib")

# ruff: noqa: E402, F401
from horovod.mxnet import _module, _sync_batch_norm  # these two hook into MXNet's own classes
from horovod.mxnet._collectives import (
    allgather,
    allreduce,
    allreduce_,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_reducescatter,
    reducescatter,
)
from horovod.mxnet._optimizer import DistributedOptimizer
from horovod.mxnet._parameters import broadcast_parameters
from horovod.mxnet._trainer import DistributedTrainer
from horovod.mxnet.compression import Compression
from horovod.mxnet.functions import allgather_object, broadcast_object
from horovod.mxnet.mpi_ops import (
    Adasum,
    Average,
    Max,
    Min,
    ProcessSet,
    Product,
    Sum,
    add_process_set,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    init,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    remove_process_set,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
