#!/bin/bash
# torchrun.sh TORCHRUN SCRIPT ARGUMENTS...: one torchrun on each of two nodes.
#SBATCH --nodes=2 --ntasks-per-node=1
export OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# shellcheck disable=SC2016
srun --kill-on-bad-exit --wait=10 bash -c 'exec "$0" --node-rank="$SLURM_NODEID" "$@"' "$1" --nnodes=2 \
    --nproc-per-node=1 --master-addr="$head" --master-port=$((29500 + SLURM_JOB_ID)) "${@:2}"
