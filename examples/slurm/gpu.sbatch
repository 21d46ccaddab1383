#!/bin/bash
# One Horovod job on GPU nodes, which resumes when it is requeued. In Horovod's environment:
#
#     sbatch gpu.sbatch pytorch_mnist.py --epochs 10
#     sbatch --nodes 4 gpu.sbatch pytorch_imagenet.py --train-dir /data/train --val-dir /data/val
#
# Keep the tasks and the GPUs of a node equal. Each rank sees them all, and pins one by its local
# rank. --gpus-per-task would hide the others, and with them NCCL's direct path between GPUs.
#
#SBATCH --job-name=horovod
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -eu
script=${1:?name the training script after this one}
shift

# Two minutes before the time limit, go back into the queue.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# Each task is one rank. Without --mpi=pmix they do not find each other. A requeued job keeps its
# id, and so its folder. srun does not take --cpus-per-task over from sbatch in every Slurm.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --unbuffered \
    python "$script" --resume --output-dir "runs/slurm-$SLURM_JOB_ID" "$@" &

# srun is in the background because bash would hold the trap back until it had ended. The signal
# cuts the first wait short, so wait again. The job's status is srun's.
wait $! || wait $!
