# @package _global_
# Train Qwen 3.5 9B with GRPO and LoRA on questions about pictures whose answer is a number.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: qwen3_5_9b
  - override /technique: rlvr
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  technique:
    rewards: [last_number]
    max_new_tokens: 1024
  data:
    max_length: 4096
    image_max_tokens: 1024  # About one megapixel.
