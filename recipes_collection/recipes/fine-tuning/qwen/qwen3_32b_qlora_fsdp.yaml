# @package _global_
# Fine-tune Qwen3 32B with QLoRA, sharded over the GPUs (FSDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: qwen3_32b
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  trainer:
    strategy: fsdp
