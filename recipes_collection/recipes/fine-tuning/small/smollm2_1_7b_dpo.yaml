# @package _global_
# Align SmolLM2 1.7B to preference pairs with DPO and LoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: smollm2_1_7b_instruct
  - override /technique: dpo
  - override /tuning: lora

instance_type: g5.2xlarge
recipes:
  data:
    max_length: 2048
