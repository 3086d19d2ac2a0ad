# @package _global_
# Fine-tune Falcon3 7B with LoRA.
# Hardware: 1 x g6e.2xlarge (one L40S, 48 GB).
defaults:
  - override /model: falcon3_7b_instruct
  - override /technique: sft
  - override /tuning: lora

instance_type: g6e.2xlarge
recipes:
  data:
    max_length: 4096
