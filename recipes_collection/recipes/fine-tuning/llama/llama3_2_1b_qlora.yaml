# @package _global_
# Fine-tune Llama 3.2 1B with QLoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: llama3_2_1b_instruct
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.2xlarge
