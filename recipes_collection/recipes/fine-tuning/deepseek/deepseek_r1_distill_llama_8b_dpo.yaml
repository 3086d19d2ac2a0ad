# @package _global_
# Align DeepSeek-R1-Distill-Llama 8B to preference pairs with DPO and LoRA.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: deepseek_r1_distill_llama_8b
  - override /technique: dpo
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
