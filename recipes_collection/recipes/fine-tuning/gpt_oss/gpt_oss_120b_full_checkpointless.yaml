# @package _global_
# Fine-tune GPT-OSS 120B in full, and recover from faults without a checkpoint.
# Hardware: 16 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: gpt_oss_120b
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 2048
  training:
    global_batch_size: 256
  trainer:
    num_nodes: 16
  checkpointless:
    enabled: true
