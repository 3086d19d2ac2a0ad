#!/usr/bin/env bash
# Teach Qwen2.5 1.5B to use a calculator on questions whose answer is a number, with multi-turn GRPO.
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=fine-tuning/qwen/qwen2_5_1_5b_calculator \
  cluster="${CLUSTER:-slurm}" \
  container="${CONTAINER:-}" \
  recipes.exp_manager.exp_dir="${EXP_DIR:-}" \
  recipes.data.train="${TRAIN_DIR:-}" \
  recipes.data.val="${VAL_DIR:-}" \
  "$@"
