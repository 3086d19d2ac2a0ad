# @package _global_
# Fine-tune Mistral 7B v0.3 with LoRA.
# Hardware: 1 x g6e.2xlarge (one L40S, 48 GB).
defaults:
  - override /model: mistral_7b_instruct_v0_3
  - override /technique: sft
  - override /tuning: lora

instance_type: g6e.2xlarge
recipes:
  data:
    max_length: 4096
