#!/bin/bash
# GRPO on GSM8K: no critic; eight answers to each question are scored against one another.
# Arguments are further Hydra overrides.
exec bash "$(dirname "$0")/submit.sh" grpo \
    algorithm.adv_estimator=grpo \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.kl_loss_coef=0.001 \
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=8 \
    "$@"
