# @package _global_
# Fine-tune SmolLM2 1.7B in full.
# Hardware: 1 x g6e.2xlarge (one L40S, 48 GB).
defaults:
  - override /model: smollm2_1_7b_instruct
  - override /technique: sft
  - override /tuning: full

instance_type: g6e.2xlarge
recipes:
  data:
    max_length: 4096
