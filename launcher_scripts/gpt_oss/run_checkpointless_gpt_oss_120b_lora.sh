#!/usr/bin/env bash
# AWS's checkpointless_gpt_oss_120b_lora, with the variables of its script.
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=fine-tuning/gpt_oss/checkpointless_gpt_oss_120b_lora \
  cluster="${CLUSTER:-k8s}" \
  container="${CONTAINER:-}" \
  recipes.exp_manager.exp_dir="${EXP_DIR:-}" \
  recipes.data.train="${TRAIN_DIR:-}" \
  recipes.data.val="${VAL_DIR:-}" \
  recipes.model.name_or_path="${MODEL_NAME_OR_PATH:-}" \
  recipes.exp_manager.checkpoint_dir="${LOG_DIR:-}" \
  "$@"
