# @package _global_
# Continue pretraining Mistral 7B on raw text with QLoRA.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: mistral_7b_instruct_v0_1
  - override /technique: pretrain
  - override /tuning: qlora

instance_type: g5.2xlarge
