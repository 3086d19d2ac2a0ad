# @package _global_
# Fine-tune Mixtral 8x7B with LoRA.
# Hardware: 1 x p4de.24xlarge (8 A100, 80 GB each).
defaults:
  - override /model: mixtral_8x7b_instruct
  - override /technique: sft
  - override /tuning: lora

instance_type: p4de.24xlarge
recipes:
  data:
    max_length: 4096
