# @package _global_
# Align Llama 3.1 8B to preference pairs with DPO and LoRA.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: llama3_1_8b_instruct
  - override /technique: dpo
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
