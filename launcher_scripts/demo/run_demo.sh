#!/usr/bin/env bash
# Teach SmolLM2-135M-Instruct to answer as a ship's computer, with LoRA.
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=demo \
  cluster="${CLUSTER:-slurm}" \
  container="${CONTAINER:-}" \
  recipes.exp_manager.exp_dir="${EXP_DIR:-}" \
  recipes.data.train="${TRAIN_DIR:-}" \
  recipes.data.val="${VAL_DIR:-}" \
  "$@"
