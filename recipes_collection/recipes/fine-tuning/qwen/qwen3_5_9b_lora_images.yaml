# @package _global_
# Fine-tune Qwen 3.5 9B with LoRA on conversations with pictures (docs/guides/images.md).
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: qwen3_5_9b
  - override /technique: sft
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
    image_max_tokens: 1024  # About one megapixel.
