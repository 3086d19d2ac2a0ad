# @package _global_
# Continue pretraining Llama 3.3 70B in full, and recover from faults without a checkpoint.
# Hardware: 16 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: llama3_3_70b_instruct
  - override /technique: pretrain
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 2048
  training:
    global_batch_size: 512
  trainer:
    num_nodes: 16
  checkpointless:
    enabled: true
