# @package _global_
# Fine-tune TinyLlama 1.1B with LoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: tinyllama_1_1b_chat
  - override /technique: sft
  - override /tuning: lora

instance_type: g5.2xlarge
