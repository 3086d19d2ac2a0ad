# @package _global_
# Fine-tune Llama 3 8B with QLoRA, one copy on each GPU (DDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: llama3_8b_instruct
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  trainer:
    strategy: ddp
