# @package _global_
# Fine-tune Qwen3 32B with LoRA.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: qwen3_32b
  - override /technique: sft
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
