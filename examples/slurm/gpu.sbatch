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

# A requeued job keeps its id, and so its folder. Your own --output-dir overrules it.
folder=runs/slurm-$SLURM_JOB_ID
previous=
for word in "$@"; do
    if [[ $previous == --output-dir ]]; then folder=$word; fi
    if [[ $word == --output-dir=* ]]; then folder=${word#*=}; fi
    previous=$word
done

# If the last allocation ran out of time and left the checkpoint as it was, so would all later ones.
checkpoint=$(stat --format '%n %y' -- "$folder"/checkpoint* 2>/dev/null || true)
note=.slurm-$SLURM_JOB_ID.requeued
if [[ -e $note ]]; then
    earlier=$(<"$note")
    rm "$note"
    if [[ $checkpoint == "$earlier" ]]; then
        echo "A whole allocation saved no checkpoint in $folder. Raise --time." >&2
        exit 1
    fi
fi

# Two minutes before the time limit, go back into the queue.
trap 'echo "$checkpoint" >"$note"; scontrol requeue "$SLURM_JOB_ID"' USR1

# Each task is one rank. Without --mpi=pmix they do not find each other.
# srun does not take --cpus-per-task over from sbatch in every Slurm.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --unbuffered \
    python "$script" --resume --output-dir "$folder" "$@" &

# srun is in the background because bash would hold the trap back until it had ended. The signal
# cuts the first wait short, so wait again. The job's status is srun's.
wait $! || wait $!
