# @package _global_
# Fine-tune Falcon-7B with QLoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: falcon_7b
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.2xlarge
