# @package _global_
# Align Gemma 4 31B to preference pairs with pictures, with DPO and LoRA (docs/guides/images.md).
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: gemma4_31b_it
  - override /technique: dpo
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
    image_max_tokens: 280
