# @package _global_
# Fine-tune Gemma 4 31B in full.
# Hardware: 2 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: gemma4_31b_it
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    num_nodes: 2
