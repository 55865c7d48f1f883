#!/bin/bash
# One node only: symmetric-run takes every node that has the address for the head, and the lab's
# nodes share theirs. The `ray stop` that it ends with sees no process outside the lab.
#SBATCH --nodes=1 --exclusive
srun --nodes=1 --ntasks=1 ray symmetric-run --address 127.0.0.10:6379 --min-nodes 1 \
    --num-cpus=1 --num-gpus=0 -- python -u "$@"
