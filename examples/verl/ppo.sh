#!/bin/bash
# PPO on GSM8K: a policy and a critic. Arguments are further Hydra overrides.
exec bash "$(dirname "$0")/submit.sh" ppo \
    algorithm.adv_estimator=gae \
    critic.optim.lr=1e-5 \
    critic.ppo_micro_batch_size_per_gpu=4 \
    "$@"
