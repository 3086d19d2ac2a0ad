# @package _global_
# Distill Llama 3.1 70B into Llama 3.1 8B on your conversations, in full. Both models are sharded.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: llama3_1_8b_instruct
  - override /technique: distill
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  technique:
    teacher: meta-llama/Llama-3.1-70B-Instruct
  data:
    max_length: 4096
