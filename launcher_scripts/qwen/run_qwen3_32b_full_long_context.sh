#!/usr/bin/env bash
# Fine-tune Qwen3 32B in full on examples of up to 131,072 tokens (docs/guides/long-context.md).
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=fine-tuning/qwen/qwen3_32b_full_long_context \
  cluster="${CLUSTER:-slurm}" \
  container="${CONTAINER:-}" \
  recipes.exp_manager.exp_dir="${EXP_DIR:-}" \
  recipes.data.train="${TRAIN_DIR:-}" \
  recipes.data.val="${VAL_DIR:-}" \
  "$@"
