# @package _global_
# Continue pretraining Mistral 7B v0.3 on raw text with DoRA, sharded over the GPUs (FSDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: mistral_7b_instruct_v0_3
  - override /technique: pretrain
  - override /tuning: dora

instance_type: g5.12xlarge
recipes:
  trainer:
    strategy: fsdp
