# @package _global_
# Fine-tune SuperNova Lite with QLoRA, one copy on each GPU (DDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: supernova_lite
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  trainer:
    strategy: ddp
