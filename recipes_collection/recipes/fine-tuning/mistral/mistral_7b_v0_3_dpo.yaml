# @package _global_
# Align Mistral 7B v0.3 to preference pairs with DPO and LoRA.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: mistral_7b_instruct_v0_3
  - override /technique: dpo
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
