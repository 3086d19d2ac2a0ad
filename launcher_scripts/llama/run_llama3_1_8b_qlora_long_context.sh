#!/usr/bin/env bash
# Fine-tune Llama 3.1 8B with QLoRA on examples of up to 400,000 tokens, on one GPU (docs/guides/long-context.md).
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=fine-tuning/llama/llama3_1_8b_qlora_long_context \
  cluster="${CLUSTER:-slurm}" \
  container="${CONTAINER:-}" \
  recipes.exp_manager.exp_dir="${EXP_DIR:-}" \
  recipes.data.train="${TRAIN_DIR:-}" \
  recipes.data.val="${VAL_DIR:-}" \
  "$@"
