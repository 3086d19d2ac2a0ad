# @package _global_
# Distill Qwen3 8B into Qwen3 1.7B on your conversations, with LoRA and a teacher in 4 bits.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: qwen3_1_7b
  - override /technique: distill
  - override /tuning: lora

instance_type: g5.2xlarge
recipes:
  technique:
    teacher: Qwen/Qwen3-8B
    teacher_load_in_4bit: true
