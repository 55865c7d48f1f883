#!/bin/bash
# What ppo.sh and grpo.sh share. Usage: submit.sh NAME [HYDRA OVERRIDES]; later overrides win.
set -euo pipefail

name=$1
shift
if [[ ! ${RAY_API_SERVER_ADDRESS:-} || ! ${CLUSTER_NODES:-} || ! ${CLUSTER_GPUS_PER_NODE:-} ]]; then
    cat >&2 <<END
$name.sh: which cluster? For one that ray.sbatch started, either of these will do:
  ~/.ray/slurm/JOBID/run $(dirname "$0")/$name.sh
  source ~/.ray/slurm/JOBID/env && $(dirname "$0")/$name.sh
For any other, set RAY_API_SERVER_ADDRESS, CLUSTER_NODES and CLUSTER_GPUS_PER_NODE.
END
    exit 2
fi
gpus=$((CLUSTER_NODES * CLUSTER_GPUS_PER_NODE))
if ((gpus == 0)); then
    echo "$name.sh: a node of this cluster has no GPU. Start it with sbatch --gpus-per-node=N." >&2
    exit 1
fi
data=$(realpath -ms "${DATA_DIR:-$HOME/data/gsm8k}")
model=${MODEL:-Qwen/Qwen2.5-0.5B-Instruct}
run=$name-$(date +%Y%m%d-%H%M%S)

# As a job too: it is the cluster that has the libraries.
ray job submit --submission-id "$run-data" --working-dir "$(dirname "$0")" -- \
    python3 gsm8k.py "$data" ${GSM8K:+--source "$GSM8K"}

# The batches grow with the cluster, so they always divide among its GPUs.
# The inner quotes keep Hydra from reading a path as syntax.
ray job submit --submission-id "$run" --no-wait -- python3 -m verl.trainer.main_ppo \
    "data.train_files='$data/train.parquet'" \
    "data.val_files='$data/test.parquet'" \
    data.train_batch_size=$((16 * gpus)) \
    data.max_prompt_length=512 \
    data.max_response_length=512 \
    "actor_rollout_ref.model.path='$model'" \
    "critic.model.path='$model'" \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=$((8 * gpus)) \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.4 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 \
    "trainer.nnodes=$CLUSTER_NODES" \
    "trainer.n_gpus_per_node=$CLUSTER_GPUS_PER_NODE" \
    'trainer.logger=[console]' \
    "trainer.experiment_name=$run" \
    trainer.val_before_train=False \
    trainer.test_freq=10 \
    trainer.total_epochs=2 \
    "$@"
echo "To see this job alone, add to raytop: --job $run"
