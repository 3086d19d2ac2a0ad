#!/usr/bin/env bash
# Fine-tune SuperNova Lite with QLoRA, one copy on each GPU (DDP).
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=fine-tuning/arcee/supernova_lite_qlora_ddp \
  cluster="${CLUSTER:-slurm}" \
  container="${CONTAINER:-}" \
  recipes.exp_manager.exp_dir="${EXP_DIR:-}" \
  recipes.data.train="${TRAIN_DIR:-}" \
  recipes.data.val="${VAL_DIR:-}" \
  "$@"
