# @package _global_
# Fine-tune Falcon3 7B in full.
# Hardware: 1 x p4d.24xlarge (8 A100, 40 GB each).
defaults:
  - override /model: falcon3_7b_instruct
  - override /technique: sft
  - override /tuning: full

instance_type: p4d.24xlarge
recipes:
  data:
    max_length: 4096
