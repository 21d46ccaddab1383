#!/bin/bash
# One Horovod job on CPU nodes, which resumes when it is requeued. In Horovod's environment:
#
#     sbatch cpu.sbatch pytorch_mnist.py --epochs 10
#     sbatch --nodes 4 --ntasks 16 --cpus-per-task 8 cpu.sbatch pytorch_mnist.py
#
#SBATCH --job-name=horovod
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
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
    python "$script" --no-cuda --resume --output-dir "runs/slurm-$SLURM_JOB_ID" "$@" &

# srun is in the background because bash would hold the trap back until it had ended. The signal
# cuts the first wait short, so wait again. The job's status is srun's.
wait $! || wait $!
