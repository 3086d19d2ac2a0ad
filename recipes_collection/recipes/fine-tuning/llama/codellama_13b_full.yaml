# @package _global_
# Fine-tune Code Llama 13B in full.
# Hardware: 1 x p4de.24xlarge (8 A100, 80 GB each).
defaults:
  - override /model: codellama_13b_instruct
  - override /technique: sft
  - override /tuning: full

instance_type: p4de.24xlarge
recipes:
  data:
    max_length: 4096
