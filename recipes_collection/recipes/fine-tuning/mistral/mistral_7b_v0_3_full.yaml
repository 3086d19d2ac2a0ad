# @package _global_
# Fine-tune Mistral 7B v0.3 in full.
# Hardware: 1 x p4d.24xlarge (8 A100, 40 GB each).
defaults:
  - override /model: mistral_7b_instruct_v0_3
  - override /technique: sft
  - override /tuning: full

instance_type: p4d.24xlarge
recipes:
  data:
    max_length: 4096
