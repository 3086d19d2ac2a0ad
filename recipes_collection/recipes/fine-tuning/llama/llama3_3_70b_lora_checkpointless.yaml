# @package _global_
# Fine-tune Llama 3.3 70B with LoRA, and recover from faults without a checkpoint.
# Hardware: 2 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: llama3_3_70b_instruct
  - override /technique: sft
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 2048
  training:
    global_batch_size: 32
  trainer:
    num_nodes: 2
  checkpointless:
    enabled: true
