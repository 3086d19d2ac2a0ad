# @package _global_
# Align GPT-OSS 20B to preference pairs with DPO and LoRA.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: gpt_oss_20b
  - override /technique: dpo
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
