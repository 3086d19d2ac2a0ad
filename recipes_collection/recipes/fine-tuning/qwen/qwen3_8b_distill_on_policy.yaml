# @package _global_
# Distill Qwen3 32B into Qwen3 8B on the student's own answers to your prompts, with the reverse KL and LoRA.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: qwen3_8b
  - override /technique: distill
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  technique:
    teacher: Qwen/Qwen3-32B
    on_policy: true
    divergence: reverse_kl
    max_new_tokens: 1024
    vllm: auto
  training:
    global_batch_size: 64
