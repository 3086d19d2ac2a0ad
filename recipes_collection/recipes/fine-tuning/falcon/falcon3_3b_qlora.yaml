# @package _global_
# Fine-tune Falcon3 3B with QLoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: falcon3_3b_instruct
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.2xlarge
