# @package _global_
# Fine-tune Mixtral 8x7B in full.
# Hardware: 2 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: mixtral_8x7b_instruct
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    num_nodes: 2
