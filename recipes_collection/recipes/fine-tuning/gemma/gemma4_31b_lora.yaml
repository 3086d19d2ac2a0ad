# @package _global_
# Fine-tune Gemma 4 31B with LoRA.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: gemma4_31b_it
  - override /technique: sft
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
