# @package _global_
# Fine-tune Qwen3 32B in full.
# Hardware: 2 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: qwen3_32b
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    num_nodes: 2
