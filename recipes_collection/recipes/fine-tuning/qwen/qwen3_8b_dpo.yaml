# @package _global_
# Align Qwen3 8B to preference pairs with DPO and LoRA.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: qwen3_8b
  - override /technique: dpo
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
