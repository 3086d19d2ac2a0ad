# @package _global_
# Fine-tune Qwen3 32B in full on examples of up to 131,072 tokens (docs/guides/long-context.md).
# Hardware: 4 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: qwen3_32b
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  model:
    rope_scaling: {rope_type: auto}  # The model's own window is 40,960 tokens.
  data:
    max_length: 131072
  training:
    global_batch_size: 16
  trainer:
    num_nodes: 4
