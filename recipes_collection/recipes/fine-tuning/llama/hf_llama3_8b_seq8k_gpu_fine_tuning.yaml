# @package _global_
# Fine-tune Llama 3 8B in full, on examples of up to 8,192 tokens, on Slurm.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /cluster: slurm
  - override /model: llama3_8b_instruct
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 8192
