#!/bin/bash
# Train for longer than the time limit: the job saves, requeues itself and continues until it is finished.
#
#   sbatch train.sbatch train.py --your-arguments
#
#SBATCH --job-name=train
#SBATCH --time=04:00:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#
# For GPUs, remove one '#' below and ask for as many as there are tasks on a node.
##SBATCH --gpus-per-node=2
#
# Warn the tasks 120 seconds before the limit: enough for one step and one save. With "B:", only this shell would hear.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#
# A requeued job keeps its id, and would otherwise overwrite its own output.
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append

set -euo pipefail

# Activate your environment here, so that `python` is the right one.

# An exact resume needs the same number of threads at every start.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
export PYTHONUNBUFFERED=1

# Some versions of srun do not inherit --cpus-per-task from the job.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" python "${@:?Name the script: sbatch train.sbatch train.py}"
