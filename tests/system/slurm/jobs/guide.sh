#!/bin/bash
# A head and a worker by `ray start --block`, with a token in the environment. The file
# `restart-JOBID` makes it start Ray again, with another token.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-task=2
export RAY_AUTH_MODE=token
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address() { getent hosts "$1" | cut -d' ' -f1; }
head=$(address "${nodes[0]}")

# The lab's nodes share one machine, so each takes free ports.
start() {
    srun --nodes=1 --ntasks=1 -w "$1" ray start --block --node-ip-address="$(address "$1")" \
        --num-cpus=1 --num-gpus=2 --dashboard-agent-listen-port=0 --min-worker-port=0 \
        --max-worker-port=0 "${@:2}" &
}

for round in first second; do
    export RAY_AUTH_TOKEN=token-of-the-$round-ray
    start "${nodes[0]}" --head --port=6379
    if [[ $round == first ]]; then
        until grep -q "Ray runtime started" "slurm-$SLURM_JOB_ID.out"; do sleep 0.5; done
        start "${nodes[1]}" --address="$head:6379"
    fi
    until rm "restart-$SLURM_JOB_ID" 2>/dev/null; do sleep 0.5; done
    jobs -p | xargs kill
    wait
done
