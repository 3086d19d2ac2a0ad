# @package _global_
# Continue pretraining Llama 2 13B on raw text with QLoRA, sharded over the GPUs (FSDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: llama2_13b_chat
  - override /technique: pretrain
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  trainer:
    strategy: fsdp
