# @package _global_
# Continue pretraining Llama 3.1 8B on raw text in full.
# Hardware: 1 x p4d.24xlarge (8 A100, 40 GB each).
defaults:
  - override /model: llama3_1_8b_instruct
  - override /technique: pretrain
  - override /tuning: full

instance_type: p4d.24xlarge
recipes:
  data:
    max_length: 4096
