# @package _global_
# Fine-tune DeepSeek-R1-Distill-Llama 70B in full.
# Hardware: 4 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: deepseek_r1_distill_llama_70b
  - override /technique: sft
  - override /tuning: full

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    num_nodes: 4
