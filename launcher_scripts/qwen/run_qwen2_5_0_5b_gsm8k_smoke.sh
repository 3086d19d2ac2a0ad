#!/usr/bin/env bash
# Try GRPO on SageMaker for under a dollar: 20 steps of Qwen2.5 0.5B on GSM8K, in the stock image.
# SPOT=true uses spot instances. The run time limit, in seconds, caps the bill.
set -euo pipefail
root="${SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${BASH_SOURCE[0]}")/../..}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \
  recipes=fine-tuning/qwen/qwen2_5_0_5b_gsm8k_smoke \
  cluster.sm_jobs_config.use_spot_instances="${SPOT:-false}" \
  cluster.sm_jobs_config.max_run=2300 \
  "$@"
