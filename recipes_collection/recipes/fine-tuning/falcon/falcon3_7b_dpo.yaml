# @package _global_
# Align Falcon3 7B to preference pairs with DPO and LoRA.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: falcon3_7b_instruct
  - override /technique: dpo
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
