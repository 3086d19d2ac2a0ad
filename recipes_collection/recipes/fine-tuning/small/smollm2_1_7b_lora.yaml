# @package _global_
# Fine-tune SmolLM2 1.7B with LoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: smollm2_1_7b_instruct
  - override /technique: sft
  - override /tuning: lora

instance_type: g5.2xlarge
